// A checkpoint's content: a flat list of leaves, each with its path.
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
    kRandomKey,  // a typed JAX key, held as its uint32 data; `text` names the generator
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

// A model's weights by Hugging Face name, or by joined path of MaxText's flat form.
using Tensors = std::unordered_map<std::string, Tensor>;

[[nodiscard]] inline std::vector<Tensor> tensors_of(const Tree& tree) {
  std::vector<Tensor> tensors;
  for (const Leaf& leaf : tree) {
    if (leaf.tensor) tensors.push_back(leaf.tensor);
  }
  return tensors;
}

// In Python's words.
[[nodiscard]] constexpr const char* kind_name(Leaf::Kind kind) {
  constexpr std::array kNames{"array", "scalar", "key", "string", "None", "dict", "list", "tuple"};
  return kNames.at(static_cast<std::size_t>(kind));
}

}  // namespace tensorferry
