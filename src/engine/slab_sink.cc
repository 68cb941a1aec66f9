#include "engine/slab_sink.h"

#include <algorithm>

#include "format/tiling.h"

namespace tensorferry {

SlabSink::SlabSink(std::vector<Tensor> tensors, std::size_t group)
    : tensors_(std::move(tensors)), group_(group) {
  for (std::size_t first = 0; first < tensors_.size(); first += group) {
    slabs_.push_back(
        slabs_for(std::ranges::max(std::span(tensors_).subspan(first, group), {}, &Tensor::bytes)));
    ends_.push_back(unit_count() + slabs_.back().size());
  }
}

Unit SlabSink::unit(std::int64_t number) const {
  const std::size_t index = std::ranges::upper_bound(ends_, number) - ends_.begin();
  const Box box = slabs_[index].box(number - (index > 0 ? ends_[index - 1] : 0));
  Unit unit;
  for (std::size_t tensor = index * group_; tensor < (index + 1) * group_; ++tensor) {
    unit.segments.push_back({tensor, box, box.shape, unit.bytes});
    unit.bytes += volume(box.shape) * size_of(tensors_[tensor].dtype());
  }
  return unit;
}

}  // namespace tensorferry
