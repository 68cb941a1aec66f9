#include "engine/magnitudes.h"

#include <algorithm>
#include <mutex>
#include <numeric>

#include "core/lists.h"
#include "engine/run.h"
#include "engine/slab_sink.h"
#include "kernel/values.h"
#include "view/views.h"

namespace tensorferry {
namespace {

// The order of the values does not matter, so this undoes a transposition.
Tensor in_stored_order(const Tensor& tensor) {
  const Shape distances = stored_distances(tensor);
  std::vector<int> order(tensor.rank());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(), [&](int axis) { return distances[axis]; });
  return transpose(tensor, order);
}

class MagnitudeSink final : public SlabSink {
 public:
  explicit MagnitudeSink(const std::vector<Tensor>& tensors)
      : SlabSink(mapped(tensors, in_stored_order), 1), largest_(tensors.size()) {}

  Bytes encode(std::int64_t number, MutableBytes buffer) override {
    const Segment slab = unit(number).segments.front();
    const std::int32_t bits =
        largest_magnitude(buffer.data(), size_of(tensors()[slab.tensor].dtype()), volume(slab.box.shape));
    const std::scoped_lock lock(mutex_);
    largest_[slab.tensor] = std::max(largest_[slab.tensor], bits);
    return {};
  }

  [[nodiscard]] float largest_of(std::size_t tensor) const {
    const auto* bits = reinterpret_cast<const std::byte*>(&largest_[tensor]);
    return static_cast<float>(value_at(bits, tensors()[tensor].dtype(), 0).first);
  }

 private:
  std::mutex mutex_;  // guards largest_
  std::vector<std::int32_t> largest_;
};

}  // namespace

std::vector<float> largest_magnitudes(const std::vector<Tensor>& tensors, const Resources& resources) {
  if (tensors.empty()) return {};
  MagnitudeSink sink(tensors);
  run(sink, make_plan(sink, resources), resources);
  std::vector<float> largest(tensors.size());
  for (std::size_t i = 0; i < largest.size(); ++i) largest[i] = sink.largest_of(i);
  return largest;
}

}  // namespace tensorferry
