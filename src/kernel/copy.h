// Copies between two strided layouts.
//
// The kernels are loops over raw memory, and know nothing of tensors or files. strided_copy() runs a nest of
// Strides, and uses transpose_matrix() where the two sides are contiguous along different axes. arithmetic.h
// casts and scales, low_rank.h merges LoRA factors, and product.h multiplies matrices for the forward pass.
// Highway picks the instruction set for those four at run time. values.h and checksum.h only examine data.
#pragma once
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/box.h"

namespace tensorferry {

// One level of a loop nest, with the bytes that each side advances by.
struct Stride {
  std::int64_t count;
  std::int64_t from;
  std::int64_t to;
};
using Strides = boost::container::small_vector<Stride, 6>;

// Orders `loops` by the destination, outermost first, and merges those that continue each other. Returns the
// bytes that are contiguous on both sides, and drops the loops that cover them.
std::int64_t simplify(Strides& loops, std::int64_t element_size);

// Calls visit(from, to) with the two offsets of every point of the nest, in order.
template <class Visit>
void for_each_offset(const Strides& loops, Visit&& visit) {
  if (loops.empty()) return visit(0, 0);
  const Stride inner = loops.back();
  Shape index(loops.size(), 0);
  for (std::int64_t from = 0, to = 0;;) {
    for (std::int64_t i = 0; i < inner.count; ++i) visit(from + i * inner.from, to + i * inner.to);
    for (std::size_t level = loops.size() - 1;;) {
      if (level-- == 0) return;
      const Stride& loop = loops[level];
      from += loop.from;
      to += loop.to;
      if (++index[level] < loop.count) break;
      index[level] = 0;
      from -= loop.count * loop.from;
      to -= loop.count * loop.to;
    }
  }
}

// Copies the elements that `loops` visit. The two sides must not overlap, and need no alignment.
void strided_copy(const std::byte* from, std::byte* to, std::int64_t element_size, Strides loops);

// Element c of the row that starts at `from + rows[r]` becomes element r of the row that starts at
// `to + columns[c]`. Elements are 1, 2, 4 or 8 bytes long.
void transpose_matrix(const std::byte* from, std::span<const std::int64_t> rows, std::byte* to,
                      std::span<const std::int64_t> columns, std::int64_t element_size);

}  // namespace tensorferry
