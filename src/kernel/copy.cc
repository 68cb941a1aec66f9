#include "kernel/copy.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace tensorferry {
namespace {

constexpr std::int64_t kWorthTransposing = 4;

// Removes from `loops` the levels along which side `dense` is contiguous, innermost first, until they span a
// cache line's worth of rows. Taking several lets a rotary interleave run as a plain transposition.
Strides take_contiguous(Strides& loops, std::int64_t size, std::int64_t Stride::*dense,
                        std::int64_t Stride::*other) {
  Strides taken;
  for (std::int64_t span = size; span < 64 * size;) {
    const auto next = std::ranges::find_if(
        loops, [&](const Stride& loop) { return loop.*dense == span && loop.*other != size; });
    if (next == loops.end()) break;
    span *= next->count;
    taken.insert(taken.begin(), *next);
    loops.erase(next);
  }
  return taken;
}

bool try_transpose(const std::byte* from, std::byte* to, std::int64_t size, Strides loops) {
  const Strides rows = take_contiguous(loops, size, &Stride::to, &Stride::from);
  const Strides columns = take_contiguous(loops, size, &Stride::from, &Stride::to);
  if (rows.empty() || columns.empty()) return false;
  std::vector<std::int64_t> row_starts;
  std::vector<std::int64_t> column_starts;
  for_each_offset(rows, [&](std::int64_t start, std::int64_t) { row_starts.push_back(start); });
  for_each_offset(columns, [&](std::int64_t, std::int64_t start) { column_starts.push_back(start); });
  if (std::min(std::ssize(row_starts), std::ssize(column_starts)) < kWorthTransposing) return false;
  for_each_offset(loops, [&](std::int64_t source, std::int64_t target) {
    transpose_matrix(from + source, row_starts, to + target, column_starts, size);
  });
  return true;
}

template <std::size_t kSize>
void copy_elements(const std::byte* from, std::byte* to, Strides loops) {
  if (try_transpose(from, to, kSize, loops)) return;
  if (loops.size() > 1 && loops.back().count < kWorthTransposing) std::swap(loops.back(), loops.end()[-2]);
  for_each_offset(loops, [from, to](std::int64_t source, std::int64_t target) {
    std::memcpy(to + target, from + source, kSize);
  });
}

}  // namespace

std::int64_t simplify(Strides& loops, std::int64_t element_size) {
  std::ranges::sort(loops, std::greater<>(), &Stride::to);
  Strides merged;
  for (const Stride& loop : loops) {
    if (loop.count == 1) continue;
    if (!merged.empty() && merged.back().from == loop.count * loop.from &&
        merged.back().to == loop.count * loop.to) {
      merged.back() = {merged.back().count * loop.count, loop.from, loop.to};
    } else {
      merged.push_back(loop);
    }
  }
  loops = std::move(merged);
  if (loops.empty() || loops.back().from != element_size || loops.back().to != element_size)
    return element_size;
  const std::int64_t run = loops.back().count * element_size;
  loops.pop_back();
  return run;
}

void strided_copy(const std::byte* from, std::byte* to, std::int64_t element_size, Strides loops) {
  const std::int64_t run = simplify(loops, element_size);
  switch (run) {
    case 1:
      return copy_elements<1>(from, to, std::move(loops));
    case 2:
      return copy_elements<2>(from, to, std::move(loops));
    case 4:
      return copy_elements<4>(from, to, std::move(loops));
    case 8:
      return copy_elements<8>(from, to, std::move(loops));
    default:
      for_each_offset(loops, [=](std::int64_t source, std::int64_t target) {
        std::memcpy(to + target, from + source, run);
      });
  }
}

}  // namespace tensorferry
