#include "view/walk.h"

#include <algorithm>

namespace tensorferry {
namespace {

using Loop = Walk::Loop;

// Summarizes some of a walk's loops: which has the longest step, and how far the others reach.
struct Nest {
  std::size_t outer = 0;
  std::int64_t reach = 0;
  std::int64_t inner_reach = 0;
};

template <class Predicate>
Nest nest_of(const Walk& walk, Predicate belongs) {
  Nest nest;
  std::int64_t longest = 0;
  std::int64_t outer_reach = 0;
  for (std::size_t i = 0; i < walk.loops.size(); ++i) {
    const Loop& loop = walk.loops[i];
    if (!belongs(loop)) continue;
    nest.reach += (loop.count - 1) * loop.step;
    if (loop.step <= longest) continue;
    nest.outer = i;
    longest = loop.step;
    outer_reach = (loop.count - 1) * loop.step;
  }
  nest.inner_reach = nest.reach - outer_reach;
  return nest;
}

// Returns `walk` with only `count` iterations of one loop, from iteration `first` on.
Walk narrowed(Walk walk, std::size_t which, std::int64_t first, std::int64_t count) {
  Loop& loop = walk.loops[which];
  walk.origin[loop.axis] += first * loop.step;
  walk.to += first * loop.to;
  loop.count = count;
  if (count == 1) walk.loops.erase(walk.loops.begin() + static_cast<std::ptrdiff_t>(which));
  return walk;
}

// Axis 0 of `walk` counts through rows of `width` elements. Leaves it counting rows, and gives the position
// within a row to `axis`. A loop that crosses the end of a row has to be cut for that.
void peel(Walk walk, std::int64_t axis, std::int64_t width, Walks& out) {
  const std::int64_t column = walk.origin[0] % width;
  const Nest nest = nest_of(walk, [&](const Loop& loop) { return loop.axis == 0 && loop.step % width != 0; });
  if (column + nest.reach < width) {
    walk.origin[0] /= width;
    walk.origin[axis] = column;
    for (Loop& loop : walk.loops) {
      if (loop.axis != 0) continue;
      if (loop.step % width == 0) {
        loop.step /= width;
      } else {
        loop.axis = axis;
      }
    }
    out.push_back(std::move(walk));
    return;
  }
  const Loop loop = walk.loops[nest.outer];
  const auto peel_turns = [&](std::int64_t first, std::int64_t count) {
    if (count > 0) peel(narrowed(walk, nest.outer, first, count), axis, width, out);
  };
  if (width % loop.step != 0 || column % loop.step + nest.inner_reach >= loop.step) {
    peel_turns(0, loop.count / 2);
    peel_turns(loop.count / 2, loop.count - loop.count / 2);
    return;
  }
  const std::int64_t per_row = width / loop.step;
  const std::int64_t head = (per_row - column / loop.step) % per_row;
  const std::int64_t rows = (loop.count - head) / per_row;
  peel_turns(0, head);
  if (rows > 0) {
    Walk middle = narrowed(walk, nest.outer, head, per_row);
    if (rows > 1) middle.loops.push_back({0, rows, width, loop.to * per_row});
    peel(std::move(middle), axis, width, out);
  }
  peel_turns(head + rows * per_row, loop.count - head - rows * per_row);
}

}  // namespace

std::int64_t Walk::last(std::int64_t axis) const {
  return origin[axis] + nest_of(*this, [&](const Loop& loop) { return loop.axis == axis; }).reach;
}

std::int64_t Walk::elements() const {
  std::int64_t count = 1;
  for (const Loop& loop : loops) count *= loop.count;
  return count;
}

Box Walk::hull() const {
  Box box{origin, Shape(origin.size(), 1)};
  for (const Loop& loop : loops) box.shape[loop.axis] += (loop.count - 1) * loop.step;
  return box;
}

Walk walk_box(const Box& box, const Shape& strides, std::int64_t to) {
  Walk walk{box.origin, {}, to};
  for (std::int64_t axis = 0; axis < std::ssize(box.shape); ++axis) {
    if (box.shape[axis] > 1) walk.loops.push_back({axis, box.shape[axis], 1, strides[axis]});
  }
  return walk;
}

void clip(const Walk& walk, std::int64_t axis, std::int64_t start, std::int64_t stop, Walks& out) {
  const Nest nest = nest_of(walk, [&](const Loop& loop) { return loop.axis == axis; });
  const std::int64_t first = walk.origin[axis];
  if (first + nest.reach < start || first >= stop || start >= stop) return;
  if (first >= start && first + nest.reach < stop) {
    out.emplace_back(walk).origin[axis] -= start;
    return;
  }
  const Loop& loop = walk.loops[nest.outer];
  const auto first_turn_at = [&](std::int64_t index) {
    return std::min(ceil_div(std::max<std::int64_t>(index - first, 0), loop.step), loop.count);
  };
  const std::int64_t inside_until = first_turn_at(stop - nest.inner_reach);
  for (std::int64_t turn = first_turn_at(start - nest.inner_reach); turn < first_turn_at(stop);) {
    const bool inside = turn >= first_turn_at(start) && turn < inside_until;
    const std::int64_t count = inside ? inside_until - turn : 1;
    clip(narrowed(walk, nest.outer, turn, count), axis, start, stop, out);
    turn += count;
  }
}

Walks clip(const Walk& walk, const Box& box) {
  Walks parts{walk};
  for (std::int64_t axis = 0; axis < std::ssize(box.shape) && !parts.empty(); ++axis) {
    Walks clipped;
    for (const Walk& part : parts)
      clip(part, axis, box.origin[axis], box.origin[axis] + box.shape[axis], clipped);
    parts = std::move(clipped);
  }
  return parts;
}

Walks reshape_walk(Walk walk, const Shape& from, const Shape& to) {
  const Shape strides = strides_of(from);
  const std::int64_t flat = dot(walk.origin, strides);
  walk.origin.assign(to.size(), 0);
  if (!to.empty()) walk.origin[0] = flat;
  for (Loop& loop : walk.loops) loop = {0, loop.count, loop.step * strides[loop.axis], loop.to};
  Walks parts{std::move(walk)};
  for (std::int64_t axis = std::ssize(to) - 1; axis > 0; --axis) {
    Walks peeled;
    for (Walk& part : parts) peel(std::move(part), axis, to[axis], peeled);
    parts = std::move(peeled);
  }
  return parts;
}

}  // namespace tensorferry
