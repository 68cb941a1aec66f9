#include "engine/sums.h"

#include <cstring>
#include <mutex>

#include "core/lists.h"
#include "engine/run.h"
#include "engine/slab_sink.h"
#include "kernel/arithmetic.h"
#include "view/views.h"

namespace tensorferry {
namespace {

std::uint32_t unordered_sum(Bytes bytes) {
  std::uint32_t sum = 0;
  for (std::size_t i = 0; i < bytes.size(); i += 2) {
    std::uint16_t bits = 0;
    std::memcpy(&bits, &bytes[i], 2);
    const std::uint32_t mixed = bits * 0x9E3779B1U;
    sum += (mixed ^ mixed >> 15) * 0x85EBCA6BU;
  }
  return sum;
}

Tensor as_bfloat16(const Summand& summand) {
  const Tensor& tensor = summand.tensor;
  return tensor.dtype() == DType::kBfloat16 ? tensor : cast(tensor, DType::kBfloat16);
}

class SumSink final : public SlabSink {
 public:
  explicit SumSink(std::vector<Summand> summands)
      : SlabSink(mapped(summands, as_bfloat16), 1), summands_(std::move(summands)) {}

  [[nodiscard]] const std::map<std::string, std::uint32_t>& sums() const { return sums_; }

  Bytes encode(std::int64_t number, MutableBytes buffer) override {
    const Segment segment = unit(number).segments.front();
    const Bytes bytes = data_of(segment, buffer);
    const auto& [tensor, name, multiplier] = summands_[segment.tensor];
    // A slab is contiguous in its tensor.
    const std::int64_t first = dot(segment.box.origin, strides_of(tensor.shape()));
    const std::uint32_t sum = multiplier
                                  ? *multiplier * sum_by_position(bytes.data(), first, std::ssize(bytes) / 2)
                                  : unordered_sum(bytes);
    const std::scoped_lock lock(mutex_);
    sums_[name] += sum;
    return {};
  }

 private:
  std::vector<Summand> summands_;
  std::mutex mutex_;
  std::map<std::string, std::uint32_t> sums_;
};

}  // namespace

std::map<std::string, std::uint32_t> add_up(std::vector<Summand> summands, Resources resources) {
  SumSink sink(std::move(summands));
  resources.progress = {};
  run(sink, make_plan(sink, resources), resources);
  return sink.sums();
}

}  // namespace tensorferry
