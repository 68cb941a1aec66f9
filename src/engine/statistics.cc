#include "engine/statistics.h"

#include "engine/run.h"
#include "engine/slab_sink.h"

namespace tensorferry {
namespace {

class StatisticsSink final : public SlabSink {
 public:
  explicit StatisticsSink(std::vector<Tensor> tensors)
      : SlabSink(std::move(tensors), 1), by_unit_(unit_count()) {}

  Bytes encode(std::int64_t number, MutableBytes buffer) override {
    by_unit_[number] = measure_values(buffer, tensors()[unit(number).segments.front().tensor].dtype());
    return {};
  }

  [[nodiscard]] std::vector<Magnitudes> by_tensor() const {
    std::vector<Magnitudes> all(tensors().size());
    for (std::int64_t number = 0; number < unit_count(); ++number)
      all[unit(number).segments.front().tensor] += by_unit_[number];
    return all;
  }

 private:
  std::vector<Magnitudes> by_unit_;
};

}  // namespace

std::vector<Magnitudes> measure_tensors(std::vector<Tensor> tensors, const Resources& resources) {
  StatisticsSink sink(std::move(tensors));
  run(sink, make_plan(sink, resources), resources);
  return sink.by_tensor();
}

}  // namespace tensorferry
