// A set of elements of a tensor, each with the place in a buffer where it is wanted. Views hand walks down to
// their inputs until they reach stored chunks, which is how a chain of views becomes one strided copy.
#pragma once
#include "core/box.h"

namespace tensorferry {

struct Walk {
  // Each iteration moves `step` indices along `axis`, and `to` bytes in the buffer. An axis may have several
  // loops.
  struct Loop {
    std::int64_t axis;
    std::int64_t count;  // at least 2
    std::int64_t step;
    std::int64_t to;
  };

  Shape origin;
  boost::container::small_vector<Loop, 4> loops;
  std::int64_t to = 0;  // the offset in the buffer of the element at `origin`

  // Returns the largest index that the walk visits on `axis`.
  [[nodiscard]] std::int64_t last(std::int64_t axis) const;
  [[nodiscard]] std::int64_t elements() const;
  // Returns the smallest box around the walk.
  [[nodiscard]] Box hull() const;
};

using Walks = boost::container::small_vector<Walk, 1>;

// Returns a walk over all of `box`, which is not empty, into offset `to` with the given strides in bytes.
[[nodiscard]] Walk walk_box(const Box& box, const Shape& strides, std::int64_t to);

// Appends the parts of `walk` whose index on `axis` is in [start, stop), with `start` as the new zero.
void clip(const Walk& walk, std::int64_t axis, std::int64_t start, std::int64_t stop, Walks& out);

// Returns the parts of `walk` that are inside `box`, with the box's origin as the new zero.
[[nodiscard]] Walks clip(const Walk& walk, const Box& box);

// Returns walks over the same elements, in an array of shape `to` in place of one of shape `from`.
[[nodiscard]] Walks reshape_walk(Walk walk, const Shape& from, const Shape& to);

}  // namespace tensorferry
