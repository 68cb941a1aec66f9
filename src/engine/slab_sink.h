// The base of the sinks that only look at data: each unit is one slab of one tensor, or of a group of them.
#pragma once
#include "core/sink.h"

namespace tensorferry {

class SlabSink : public Sink {
 public:
  // Each run of `group` consecutive tensors must have one shape.
  SlabSink(std::vector<Tensor> tensors, std::size_t group);

  [[nodiscard]] const std::vector<Tensor>& tensors() const final { return tensors_; }
  [[nodiscard]] std::int64_t unit_count() const final { return ends_.empty() ? 0 : ends_.back(); }
  // Returns a unit with one segment for each tensor of its group.
  [[nodiscard]] Unit unit(std::int64_t number) const override;

 protected:
  [[nodiscard]] MutableBytes data_of(const Segment& segment, MutableBytes buffer) const {
    return buffer.subspan(segment.offset,
                          volume(segment.box.shape) * size_of(tensors_[segment.tensor].dtype()));
  }

 private:
  std::vector<Tensor> tensors_;
  std::size_t group_;
  std::vector<Grid> slabs_;
  std::vector<std::int64_t> ends_;
};

}  // namespace tensorferry
