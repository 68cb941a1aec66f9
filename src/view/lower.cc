#include "view/lower.h"

#include <algorithm>
#include <cstdlib>

#include "store/any/locate.h"

namespace tensorferry {

void lower(const Tensor& tensor, const Box& box, const Shape& layout, std::int64_t to, Transfers& out) {
  if (volume(box.shape) == 0) return;
  tensor.node().lower(walk_box(box, strides_of(layout, size_of(tensor.dtype())), to), {}, out);
}

std::vector<const Source*> sources_of(const Tensor& tensor) {
  std::vector<const Source*> sources;
  tensor.node().collect(sources);
  return sources;
}

Box hull_of(std::span<const Transfer> transfers) {
  Box hull = transfers.front().walk.hull();
  for (const Transfer& transfer : transfers.subspan(1)) {
    const Box box = transfer.walk.hull();
    for (std::size_t axis = 0; axis < box.shape.size(); ++axis) {
      const std::int64_t end =
          std::max(hull.origin[axis] + hull.shape[axis], box.origin[axis] + box.shape[axis]);
      hull.origin[axis] = std::min(hull.origin[axis], box.origin[axis]);
      hull.shape[axis] = end - hull.origin[axis];
    }
  }
  return hull;
}

Shape stored_distances(const Tensor& tensor) {
  const auto locate = [&](const Shape& point) {
    Transfers found;
    tensor.node().lower({point}, {}, found);
    const Transfer& transfer = found.front();
    const Grid& grid = transfer.source->grid();
    const Shape strides = strides_of(grid.shape);
    return std::pair(transfer.source,
                     dot(grid.box(transfer.chunk).origin, strides) + dot(transfer.walk.origin, strides));
  };
  Shape distances(tensor.rank(), 0);
  if (tensor.bytes() == 0) return distances;
  Shape point(tensor.rank(), 0);
  const auto [source, start] = locate(point);
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape()[axis] == 1) continue;
    point[axis] = 1;
    const auto [other, offset] = locate(point);
    point[axis] = 0;
    distances[axis] = other == source ? std::abs(offset - start) : kMaxTensorBytes;
  }
  return distances;
}

}  // namespace tensorferry
