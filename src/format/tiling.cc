#include "format/tiling.h"

#include <algorithm>
#include <numeric>

#include "store/store.h"
#include "view/lower.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kMinTileBytes = kMiB;
constexpr std::int64_t kMaxTileBytes = 8 * kMiB;
constexpr std::int64_t kMaxSlabBytes = 4 * kMiB;

// Narrower rows are slow to copy, and so short an axis (a head dimension) is never sharded.
constexpr std::int64_t kMinRowBytes = 128;

// Returns the length of piece that cuts `size` with the least padding. It is near `wanted`, and within
// [least, most] if possible.
std::int64_t even_piece(std::int64_t size, std::int64_t wanted, std::int64_t least, std::int64_t most) {
  const auto cost = [&](std::int64_t piece) {
    return std::tuple(round_up(size, piece), piece > wanted, std::abs(piece - wanted));
  };
  std::int64_t best = ceil_div(size, ceil_div(size, wanted));
  for (std::int64_t count = ceil_div(size, most); count <= size && ceil_div(size, count) >= least; ++count)
    best = std::min(best, ceil_div(size, count), [&](auto a, auto b) { return cost(a) < cost(b); });
  return best;
}

// Returns the first index of `axis` that comes from another chunk than index 0, or the axis's size.
std::int64_t first_seam(const Tensor& tensor, std::size_t axis) {
  const std::int64_t size = tensor.shape()[axis];
  Box line = whole(Shape(tensor.rank(), 1));
  std::int64_t seam = size;
  while (seam == size && line.shape[axis] < size) {
    line.shape[axis] = std::min(16 * line.shape[axis], size);
    Transfers transfers;
    lower(tensor, line, line.shape, 0, transfers);
    const Transfer first =
        *std::ranges::min_element(transfers, {}, [](const Transfer& t) { return t.walk.to; });
    for (const Transfer& other : transfers) {
      if (other.source == first.source && other.chunk == first.chunk) continue;
      seam = std::min(seam, other.walk.to / size_of(tensor.dtype()));
    }
  }
  return seam;
}

}  // namespace

Grid tiles_for(const Tensor& tensor) {
  Grid grid = one_cell(tensor.shape());
  Shape& tile = grid.cell;
  const std::int64_t element = size_of(tensor.dtype());
  const auto bytes = [&] { return volume(tile) * element; };
  if (tensor.bytes() <= 2 * kMinTileBytes) return grid;

  for (int round = 0; round < 3; ++round) {
    if (bytes() >= 2 * kMinTileBytes) tile.front() = ceil_div(tile.front(), 2);
    const bool stays_wide =
        tile.back() * element >= 2 * kMinRowBytes && grid.shape.back() * element > 4 * kMinRowBytes;
    if (tensor.rank() > 1 && bytes() >= 2 * kMinTileBytes && stays_wide)
      tile.back() = ceil_div(tile.back(), 2);
  }
  // Halving a short axis can leave much padding: 9 heads in tiles of 2 are stored as 10.
  if (const std::int64_t size = grid.shape.front(); round_up(size, tile.front()) > size + size / 32)
    tile.front() = even_piece(size, tile.front(), ceil_div(tile.front(), 2), tile.front());

  // Small tiles keep the work in the cache. Huge tensors get larger ones, to keep their index small.
  const std::int64_t target = std::clamp(tensor.bytes() / 4096, 2 * kMinTileBytes, kMaxTileBytes);
  const Shape distances = stored_distances(tensor);
  Shape axes(tensor.rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::stable_sort(axes, std::greater<>(), [&](std::int64_t axis) { return distances[axis]; });
  for (const std::int64_t axis : axes) {
    if (bytes() <= target) break;
    const std::int64_t slice = bytes() / tile[axis];
    const std::int64_t most = std::min(2 * target, kMaxTileBytes) / slice;
    tile[axis] =
        slice >= target ? 1 : even_piece(tile[axis], target / slice, ceil_div(kMinTileBytes, slice), most);
  }
  return grid;
}

Shape chunk_shape_in(const Tensor& tensor) {
  Shape shape(tensor.rank(), 1);
  for (std::size_t axis = 0; axis < shape.size() && tensor.bytes() > 0; ++axis)
    shape[axis] = first_seam(tensor, axis);
  return shape;
}

Grid slabs_for(const Tensor& tensor) {
  const std::int64_t element = size_of(tensor.dtype());
  Grid grid{tensor.shape(), slab_shape(tensor.shape(), kMaxSlabBytes / element)};
  if (tensor.bytes() <= kMaxSlabBytes / 4) return grid;
  // Find the innermost axis that has to be cut, or the first if none has.
  std::size_t axis = grid.cell.size() - 1;
  while (axis > 0 && grid.cell[axis] == grid.shape[axis]) --axis;
  std::int64_t& rows = grid.cell[axis];
  const std::int64_t row_bytes = volume(grid.cell) / rows * element;
  const std::int64_t seam = first_seam(tensor, axis);
  if (seam == grid.shape[axis]) {
    const std::int64_t page_rows = kPageBytes / std::gcd(kPageBytes, row_bytes);
    if (rows < seam && rows > page_rows) rows -= rows % page_rows;
  } else if (seam > rows) {
    // A slab that straddles two chunks ties them together, so a larger one is better if only it divides the
    // chunk evenly.
    const std::int64_t larger = even_piece(seam, rows, ceil_div(rows, 8), 2 * rows);
    rows = seam % larger == 0 ? larger : even_piece(seam, rows, ceil_div(rows, 8), rows);
  } else {
    rows = seam * std::clamp<std::int64_t>(kMaxSlabBytes / 8 / (seam * row_bytes), 1, rows / seam);
  }
  return grid;
}

}  // namespace tensorferry
