#include "core/box.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/text.h"

namespace tensorferry {

std::int64_t volume(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

Shape strides_of(const Shape& shape, std::int64_t element_size) {
  Shape strides(shape.size());
  std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), element_size, std::multiplies<>());
  return strides;
}

std::int64_t dot(const Shape& a, const Shape& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), std::int64_t{0});
}

Box whole(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }

std::int64_t checked_bytes(DType dtype, const Shape& shape) {
  if (shape.size() > kMaxRank) throw invalid("it has more than the limit of {} axes", kMaxRank);
  std::int64_t bytes = size_of(dtype);
  for (const std::int64_t size : shape) {
    if (size < 0) throw invalid("its shape {} has a negative size", format_shape(shape));
    if (size > kMaxTensorBytes / bytes) {
      throw invalid("{} is past the limit of {} for one tensor", format_type(dtype, shape),
                    format_bytes(kMaxTensorBytes));
    }
    bytes *= std::max<std::int64_t>(size, 1);
  }
  return volume(shape) * size_of(dtype);
}

std::string format_shape(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

std::string format_type(DType dtype, const Shape& shape) {
  return std::string(name_of(dtype)) + format_shape(shape);
}

std::int64_t Grid::size() const { return volume(counts()); }

Shape Grid::counts() const {
  Shape counts(shape.size());
  std::ranges::transform(shape, cell, counts.begin(), ceil_div);
  return counts;
}

Shape Grid::position(std::int64_t number) const {
  Shape position = counts();
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    const std::int64_t count = position[axis];
    position[axis] = number % count;
    number /= count;
  }
  return position;
}

Box Grid::box(std::int64_t number) const {
  Box box{position(number), cell};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    box.origin[axis] *= cell[axis];
    box.shape[axis] = std::min(cell[axis], shape[axis] - box.origin[axis]);
  }
  return box;
}

std::int64_t Grid::number_at(const Shape& point) const {
  std::int64_t number = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    number = number * ceil_div(shape[axis], cell[axis]) + point[axis] / cell[axis];
  return number;
}

Grid one_cell(const Shape& shape) { return {shape, slab_shape(shape, kMaxTensorBytes)}; }

Shape slab_shape(const Shape& shape, std::int64_t elements) {
  Shape slab(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    slab[axis] = std::max<std::int64_t>(std::min(elements, shape[axis]), 1);
    if (slab[axis] < shape[axis]) break;
    elements /= slab[axis];
  }
  return slab;
}

}  // namespace tensorferry
