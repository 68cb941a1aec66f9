// Lowers a lazy tensor to copies: finds which parts of which stored chunks make up a box of it.
#pragma once
#include <vector>

#include "core/tensor.h"
#include "kernel/arithmetic.h"
#include "view/walk.h"

namespace tensorferry {

// One strided copy out of one chunk, with the arithmetic to do on the way.
struct Transfer {
  const Source* source;
  std::int64_t chunk;
  Walk walk;  // in the chunk's own coordinates
  Steps steps;
  std::byte* buffer = nullptr;  // what the walk's offsets count from
  std::size_t tag = 0;          // free for the caller
  Loss loss;                    // set when it has run
};
using Transfers = std::vector<Transfer>;

class Node {
 public:
  Node(DType dtype, Shape shape) : type_{dtype, std::move(shape)} {}
  virtual ~Node() = default;
  [[nodiscard]] const Tensor::Type& type() const { return type_; }

  // Appends the transfers that deliver `walk`. They do `then` after this node's own arithmetic.
  virtual void lower(Walk walk, const Steps& then, Transfers& out) const = 0;
  // Appends the stored arrays below this node, perhaps with repeats.
  virtual void collect(std::vector<const Source*>& out) const = 0;

 private:
  Tensor::Type type_;
};

// Appends the transfers that put `box` of `tensor` at offset `to` of a buffer that has the shape `layout`.
void lower(const Tensor& tensor, const Box& box, const Shape& layout, std::int64_t to, Transfers& out);

// Returns the stored arrays below `tensor`, perhaps with repeats. A tensor that is not a view has just one.
[[nodiscard]] std::vector<const Source*> sources_of(const Tensor& tensor);
[[nodiscard]] inline const Source& source_of(const Tensor& tensor) { return *sources_of(tensor).front(); }

// Returns the smallest box around `transfers`, which are all from one chunk.
[[nodiscard]] Box hull_of(std::span<const Transfer> transfers);

// Returns, for each axis, how many elements apart two neighbors are in storage. Different arrays count as
// very far apart.
[[nodiscard]] Shape stored_distances(const Tensor& tensor);

}  // namespace tensorferry
