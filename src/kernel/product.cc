#include "kernel/product.h"

#include <algorithm>
#include <array>

// The tiles are arrays of vectors, which need a size that is known when compiling.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/product.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tensorferry::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::ScalableTag<float>;
using Vector = hn::Vec<Tag>;

constexpr std::int64_t kLanes = hn::MaxLanes(Tag());
constexpr std::int64_t kLineBytes = 64;
// A tile's sums fill the registers that its two vectors of weights and one input leave.
constexpr int kTileRows = kLanes == 16 ? 12 : 6;
constexpr std::int64_t kBlockRows = 96;

HWY_INLINE Vector load(const float* from) { return hn::LoadU(Tag(), from); }
HWY_INLINE Vector load(const hwy::bfloat16_t* from) {
  return hn::PromoteTo(Tag(), hn::LoadU(hn::Rebind<hwy::bfloat16_t, Tag>(), from));
}

// Adds one strip's contribution to a tile of `sums`, kRows by kVectors. Both `weights` and `sums` are a panel
// wide.
template <int kRows, int kVectors, class Weight>
HWY_INLINE void add_tile(const float* strip, const Weight* weights, std::int64_t inputs, float* sums) {
  Vector tile[kRows * kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i)
    tile[i] = load(sums + i / kVectors * kPanelWidth + i % kVectors * kLanes);
  for (std::int64_t k = 0; k < inputs; ++k, weights += kPanelWidth) {
    if constexpr (kVectors * kLanes == kPanelWidth && kRows <= 2)
      __builtin_prefetch(weights + 32 * kPanelWidth);
    Vector row[kVectors];
#pragma GCC unroll 32
    for (int v = 0; v < kVectors; ++v) row[v] = load(weights + v * kLanes);
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i)
      tile[i] = hn::MulAdd(hn::Set(Tag(), strip[i / kVectors * kStripWidth + k]), row[i % kVectors], tile[i]);
  }
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i)
    hn::StoreU(tile[i], Tag(), sums + i / kVectors * kPanelWidth + i % kVectors * kLanes);
}

template <int kRows>
HWY_INLINE void add_rows(const float* strip, const float* weights, std::int64_t inputs, std::int64_t rows,
                         float* sums) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return add_rows<kRows - 1>(strip, weights, inputs, rows, sums);
  }
  for (std::int64_t column = 0; column < kPanelWidth; column += 2 * kLanes)
    add_tile<kRows, 2>(strip, weights + column, inputs, sums + column);
}

// With few rows the time goes to reading the weights. With more, casting them to float32 once for all rows
// pays.
template <class Weight>
void add_strip(const float* strip, const Weight* weights, std::int64_t inputs, std::int64_t rows,
               float* sums) {
  if (rows == 1) return add_tile<1, kPanelWidth / kLanes>(strip, weights, inputs, sums);
  if (rows == 2) return add_tile<2, kPanelWidth / kLanes>(strip, weights, inputs, sums);
  alignas(kLineBytes) std::array<float, kStripWidth * kPanelWidth> wide;
  for (std::int64_t i = 0; i < inputs * kPanelWidth; i += kLanes)
    hn::Store(load(weights + i), Tag(), &wide[i]);
  const auto* next = reinterpret_cast<const char*>(weights + inputs * kPanelWidth);
  const std::int64_t share = wide.size() * sizeof(Weight) / ((rows + kTileRows - 1) / kTileRows);
  for (std::int64_t row = 0; row < rows; row += kTileRows, next += share) {
    for (std::int64_t line = 0; line < share; line += kLineBytes) __builtin_prefetch(next + line, 0, 2);
    add_rows<kTileRows>(strip + row * kStripWidth, wide.data(), inputs, rows - row, sums + row * kPanelWidth);
  }
}

template <class Weight>
void multiply_as(const PanelProduct& product) {
  const auto* panel = reinterpret_cast<const Weight*>(product.panel);
  alignas(kLineBytes) std::array<float, kBlockRows * kPanelWidth> sums;
  for (std::int64_t first = 0; first < product.rows; first += kBlockRows) {
    const std::int64_t rows = std::min(kBlockRows, product.rows - first);
    std::fill_n(sums.begin(), rows * kPanelWidth, 0.0F);
    for (std::int64_t k = 0; k < product.inputs; k += kStripWidth) {
      add_strip(product.strips + k * product.rows + first * kStripWidth, panel + k * kPanelWidth,
                std::min(kStripWidth, product.inputs - k), rows, sums.data());
    }
    for (std::int64_t row = 0; row < rows; ++row)
      std::copy_n(&sums[row * kPanelWidth], product.outputs,
                  product.out + (first + row) * product.out_stride);
  }
}

void multiply_any(const PanelProduct& product) {
  product.dtype == DType::kBfloat16 ? multiply_as<hwy::bfloat16_t>(product) : multiply_as<float>(product);
}

void run_dots(const Vectors& vectors, const float* x, float* out) {
  for (std::int64_t i = 0; i < vectors.count; ++i) {
    const float* vector = vectors.data + i * vectors.stride;
    Vector sums = hn::Zero(Tag());
    std::int64_t k = 0;
    for (; k + kLanes <= vectors.size; k += kLanes) sums = hn::MulAdd(load(vector + k), load(x + k), sums);
    float sum = hn::GetLane(hn::SumOfLanes(Tag(), sums));
    for (; k < vectors.size; ++k) sum += vector[k] * x[k];
    out[i] = sum;
  }
}

void run_weighted_sum(const Vectors& vectors, const float* weights, float* out) {
  std::fill_n(out, vectors.size, 0.0F);
  for (std::int64_t i = 0; i < vectors.count; ++i) {
    const float* vector = vectors.data + i * vectors.stride;
    const Vector weight = hn::Set(Tag(), weights[i]);
    std::int64_t k = 0;
    for (; k + kLanes <= vectors.size; k += kLanes)
      hn::StoreU(hn::MulAdd(weight, load(vector + k), load(out + k)), Tag(), out + k);
    for (; k < vectors.size; ++k) out[k] += weights[i] * vector[k];
  }
}

}  // namespace tensorferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorferry {

HWY_EXPORT(multiply_any);
HWY_EXPORT(run_dots);
HWY_EXPORT(run_weighted_sum);

void multiply_panel(const PanelProduct& product) { HWY_DYNAMIC_DISPATCH(multiply_any)(product); }

void dot_each(const Vectors& vectors, const float* x, float* out) {
  HWY_DYNAMIC_DISPATCH(run_dots)(vectors, x, out);
}

void weighted_sum(const Vectors& vectors, const float* weights, float* out) {
  HWY_DYNAMIC_DISPATCH(run_weighted_sum)(vectors, weights, out);
}

}  // namespace tensorferry
#endif
