#include "engine/compare.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <cstring>

#include "core/lists.h"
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

// Leaves out what is NaN or Inf on both sides alike.
void add_products(double a, double b, InnerProducts& products) {
  if (std::isfinite(a) && std::isfinite(b)) {
    products += {a * a, b * b, a * b, (a - b) * (a - b)};
  } else if (distance(a, b) > 0) {
    products.ab = products.gap = NAN;
  }
}

// Takes any dtypes and values, one value at a time.
Gaps measure_any_gaps(Bytes a, DType type_a, Bytes b, DType type_b,
                      const std::optional<Tolerance>& tolerance) {
  const bool is_long = is_long_integer(type_a) || is_long_integer(type_b);
  const std::int64_t size = size_of(type_a);
  Gaps found;
  for (std::int64_t i = 0, count = std::ssize(a) / size; i < count; ++i) {
    const auto [real_a, imaginary_a] = value_at(a.data(), type_a, i);
    const auto [real_b, imaginary_b] = value_at(b.data(), type_b, i);
    add_products(real_a, real_b, found.products);
    add_products(imaginary_a, imaginary_b, found.products);
    if (type_a == type_b && std::memcmp(&a[i * size], &b[i * size], size) == 0) continue;
    const double gap = is_long ? long_distance(a, type_a, b, type_b, i)
                               : std::max(distance(real_a, real_b), distance(imaginary_a, imaginary_b));
    const double scale = std::max(std::abs(real_b), std::abs(imaginary_b));
    if (!tolerance || std::isinf(gap) || gap > tolerance->absolute + tolerance->relative * scale)
      ++found.values;
    found.max_abs = std::max(found.max_abs, gap);
    if (gap > 0) found.max_rel = std::max(found.max_rel, std::isinf(gap) ? gap : gap / scale);
  }
  return found;
}

class DiffSink final : public SlabSink {
 public:
  // The tensors come in pairs.
  DiffSink(std::vector<Tensor> pairs, const DiffOptions& options, bool measures)
      : SlabSink(std::move(pairs), 2), options_(options), measures_(measures), by_unit_(unit_count()) {}

  Bytes encode(std::int64_t number, MutableBytes buffer) override {
    const Unit pair = unit(number);
    by_unit_[number] = compare(pair.segments[0], pair.segments[1], buffer);
    return {};
  }

  // Adds the units up in their order, so that the sums do not depend on the threads.
  [[nodiscard]] std::vector<Gaps> by_pair() const {
    std::vector<Gaps> all(tensors().size() / 2);
    for (std::int64_t number = 0; number < unit_count(); ++number) {
      const Gaps& found = by_unit_[number];
      Gaps& pair = all[unit(number).segments.front().tensor / 2];
      pair.products += found.products;
      pair.values += found.values;
      pair.max_abs = std::max(pair.max_abs, found.max_abs);
      pair.max_rel = std::max(pair.max_rel, found.max_rel);
    }
    return all;
  }

 private:
  [[nodiscard]] Gaps compare(const Segment& first, const Segment& second, MutableBytes buffer) const {
    const DType type_a = tensors()[first.tensor].dtype();
    const DType type_b = tensors()[second.tensor].dtype();
    const MutableBytes a = data_of(first, buffer);
    const MutableBytes b = data_of(second, buffer);
    clear_unused_bits(a, type_a);
    clear_unused_bits(b, type_b);
    if (type_a == type_b && std::memcmp(a.data(), b.data(), a.size()) == 0) {
      const double squares = measures_ ? measure_values(a, type_a).squares : 0;
      return {{squares, squares, squares}};
    }
    if (!measures_) return {.values = 1};
    std::optional<Tolerance> tolerance;
    if (type_a != type_b || options_.atol || options_.rtol)
      tolerance = {options_.atol.value_or(0), options_.rtol.value_or(0)};
    const std::optional<Gaps> finite =
        is_wide_float(type_a) && is_wide_float(type_b)
            ? measure_gaps({a.data(), type_a}, {b.data(), type_b}, volume(first.box.shape), tolerance)
            : std::nullopt;
    return finite ? *finite : measure_any_gaps(a, type_a, b, type_b, tolerance);
  }

  const DiffOptions& options_;
  bool measures_;  // if false, the sink only tells whether any bit differs
  std::vector<Gaps> by_unit_;
};

}  // namespace

std::vector<InnerProducts> compare_values(std::vector<Tensor> pairs, const DiffOptions& options,
                                          std::vector<Difference>& results) {
  DiffSink sink(std::move(pairs), options, true);
  run(sink, make_plan(sink, options.resources), options.resources);
  const std::vector<Gaps> found = sink.by_pair();
  for (std::size_t i = 0; i < found.size(); ++i) {
    results[i].values = found[i].values;
    results[i].max_abs = found[i].max_abs;
    results[i].max_rel = found[i].max_rel;
    results[i].rel_l2 = found[i].products.relative_l2();
    results[i].cosine = found[i].products.cosine();
  }
  return mapped(found, &Gaps::products);
}

bool same_bits(std::vector<Tensor> pairs, Resources resources) {
  resources.progress = {};
  const DiffOptions options;
  DiffSink sink(std::move(pairs), options, false);
  run(sink, make_plan(sink, resources), resources);
  return std::ranges::all_of(sink.by_pair(), [](const Gaps& pair) { return pair.values == 0; });
}

bool same_weight(const Tensor& a, const Tensor& b, const Resources& resources) {
  if (a.shape() != b.shape() || !is_wide_float(a.dtype()) || !is_wide_float(b.dtype())) return false;
  const DType dtype = a.dtype() == b.dtype() ? a.dtype() : DType::kFloat32;
  return same_bits({a.dtype() == dtype ? a : cast(a, dtype), b.dtype() == dtype ? b : cast(b, dtype)},
                   resources);
}

}  // namespace tensorferry
