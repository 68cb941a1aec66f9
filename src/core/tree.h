// A checkpoint's content, and the types that all other modules share.
//
// A Tree is a flattened pytree: a list of Leaf, each with a Path (path.h) and usually a Tensor. A Tensor
// (tensor.h) is a lazy expression over Sources. A Source (source.h) is a stored array of one DType, cut into
// chunks by a Grid (box.h). A Sink (sink.h) says which Boxes of which Tensors make up an output. format/
// makes Sources and Sinks, view/ builds Tensors, and engine/ moves the data from Sources to a Sink.
#pragma once
#include <array>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/path.h"
#include "core/tensor.h"

namespace tensorferry {

struct Leaf {
  enum class Kind : std::uint8_t {
    kArray,
    kScalar,     // a Python number, held as a tensor of rank 0
    kRandomKey,  // a typed JAX key, held as its uint32 data; `text` names the PRNG implementation
    kString,     // held in `text`
    kNone,
    kEmptyDict,
    kEmptyList,
    kEmptyTuple,
  };

  Path path;
  Tensor tensor;  // set for the first three kinds
  Kind kind = Kind::kArray;
  std::string text = {};
};

using Tree = std::vector<Leaf>;

// Maps Hugging Face names, or joined paths of MaxText's flat form, to a model's weights.
using Tensors = std::unordered_map<std::string, Tensor>;

[[nodiscard]] inline std::vector<Tensor> tensors_of(const Tree& tree) {
  std::vector<Tensor> tensors;
  for (const Leaf& leaf : tree) {
    if (leaf.tensor) tensors.push_back(leaf.tensor);
  }
  return tensors;
}

// Returns the name that Python has for `kind`.
[[nodiscard]] constexpr const char* kind_name(Leaf::Kind kind) {
  constexpr std::array kNames{"array", "scalar", "key", "string", "None", "dict", "list", "tuple"};
  return kNames.at(static_cast<std::size_t>(kind));
}

}  // namespace tensorferry
