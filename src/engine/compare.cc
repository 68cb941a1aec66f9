#include "engine/compare.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <cstring>
#include <mutex>

#include "engine/run.h"
#include "engine/slab_sink.h"
#include "kernel/values.h"
#include "view/views.h"

namespace tensorferry {
namespace {

double distance(double a, double b) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  return std::isnan(a - b) ? HUGE_VAL : std::abs(a - b);
}

bool is_long_integer(DType dtype) { return dtype == DType::kInt64 || dtype == DType::kUint64; }

// A double cannot hold every 64-bit integer, and a long double can.
double long_distance(Bytes a, DType type_a, Bytes b, DType type_b, std::int64_t i) {
  const auto exact = [i](Bytes elements, DType dtype) -> std::complex<long double> {
    if (!is_long_integer(dtype))
      return std::make_from_tuple<std::complex<double>>(value_at(elements.data(), dtype, i));
    std::uint64_t bits = 0;
    std::memcpy(&bits, &elements[i * sizeof bits], sizeof bits);
    return dtype == DType::kInt64 ? static_cast<long double>(static_cast<std::int64_t>(bits)) : bits;
  };
  const long double gap = std::abs(exact(a, type_a) - exact(b, type_b));
  return std::isnan(gap) ? HUGE_VAL : static_cast<double>(gap);
}

class DiffSink final : public SlabSink {
 public:
  // The tensors come in pairs, and `results` has an entry for each pair.
  DiffSink(std::vector<Tensor> pairs, const DiffOptions& options, std::vector<Difference>& results,
           bool measures)
      : SlabSink(std::move(pairs), 2), options_(options), results_(results), measures_(measures) {}

  Bytes encode(std::int64_t number, MutableBytes buffer) override {
    const Unit pair = unit(number);
    const Difference found = compare(pair.segments[0], pair.segments[1], buffer);
    const std::scoped_lock lock(mutex_);
    Difference& result = results_[pair.segments[0].tensor / 2];
    result.values += found.values;
    result.max_abs = std::max(result.max_abs, found.max_abs);
    result.max_rel = std::max(result.max_rel, found.max_rel);
    return {};
  }

 private:
  [[nodiscard]] Difference compare(const Segment& first, const Segment& second, MutableBytes buffer) const {
    const DType type_a = tensors()[first.tensor].dtype();
    const DType type_b = tensors()[second.tensor].dtype();
    const MutableBytes a = data_of(first, buffer);
    const MutableBytes b = data_of(second, buffer);
    clear_unused_bits(a, type_a);
    clear_unused_bits(b, type_b);
    Difference found;
    if (type_a == type_b && std::memcmp(a.data(), b.data(), a.size()) == 0) return found;
    if (!measures_) return {.values = 1};
    const bool by_bits = type_a == type_b && !options_.atol && !options_.rtol;
    const bool is_long = is_long_integer(type_a) || is_long_integer(type_b);
    const std::int64_t size = size_of(type_a);
    for (std::int64_t i = 0, count = volume(first.box.shape); i < count; ++i) {
      if (type_a == type_b && std::memcmp(&a[i * size], &b[i * size], size) == 0) continue;
      const auto [real_a, imaginary_a] = value_at(a.data(), type_a, i);
      const auto [real_b, imaginary_b] = value_at(b.data(), type_b, i);
      const double gap = is_long ? long_distance(a, type_a, b, type_b, i)
                                 : std::max(distance(real_a, real_b), distance(imaginary_a, imaginary_b));
      const double scale = std::max(std::abs(real_b), std::abs(imaginary_b));
      if (by_bits || std::isinf(gap) || gap > options_.atol.value_or(0) + options_.rtol.value_or(0) * scale)
        ++found.values;
      found.max_abs = std::max(found.max_abs, gap);
      if (gap > 0) found.max_rel = std::max(found.max_rel, std::isinf(gap) ? gap : gap / scale);
    }
    return found;
  }

  const DiffOptions& options_;
  std::vector<Difference>& results_;
  bool measures_;  // if false, the sink only tells whether any bit differs
  std::mutex mutex_;
};

}  // namespace

void compare_values(std::vector<Tensor> pairs, const DiffOptions& options, std::vector<Difference>& results) {
  DiffSink sink(std::move(pairs), options, results, true);
  run(sink, make_plan(sink, options.resources), options.resources);
}

bool same_bits(std::vector<Tensor> pairs, Resources resources) {
  resources.progress = {};
  const DiffOptions options;
  std::vector<Difference> results(pairs.size() / 2);
  DiffSink sink(std::move(pairs), options, results, false);
  run(sink, make_plan(sink, resources), resources);
  return std::ranges::all_of(results, [](const Difference& result) { return result.values == 0; });
}

bool same_weight(const Tensor& a, const Tensor& b, const Resources& resources) {
  if (a.shape() != b.shape() || !is_wide_float(a.dtype()) || !is_wide_float(b.dtype())) return false;
  const DType dtype = a.dtype() == b.dtype() ? a.dtype() : DType::kFloat32;
  return same_bits({a.dtype() == dtype ? a : cast(a, dtype), b.dtype() == dtype ? b : cast(b, dtype)},
                   resources);
}

}  // namespace tensorferry
