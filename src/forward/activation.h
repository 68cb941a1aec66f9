// Activation functions. Each propagates NaN.
#pragma once
#include <algorithm>
#include <cmath>
#include <numbers>

#include "forward/rows.h"

namespace tensorferry {

[[nodiscard]] inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
[[nodiscard]] inline float silu(float x) { return x * sigmoid(x); }
[[nodiscard]] inline float relu(float x) { return x < 0 ? 0 : x; }
[[nodiscard]] inline float gelu(float x) { return x / 2 * (1 + std::erf(x / std::numbers::sqrt2_v<float>)); }
[[nodiscard]] inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// This uses (1 + tanh(y)) / 2 = sigmoid(2 y), which is faster.
[[nodiscard]] inline float gelu_tanh(float x) {
  constexpr float kTwiceRoot = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  return x * sigmoid(kTwiceRoot * (x + 0.044715F * x * x * x));
}

// A `cap` of 0 disables soft-capping.
[[nodiscard]] inline float soft_capped(float x, float cap) { return cap == 0 ? x : cap * std::tanh(x / cap); }

// `sink` is an attention sink: an extra logit that adds to the denominator and has no output.
inline void softmax(std::span<float> values, float sink = -HUGE_VALF) {
  const float most = std::max(std::ranges::max(values), sink);
  float sum = std::exp(sink - most);
  for (float& value : values) sum += value = std::exp(value - most);
  scale(values, 1 / sum);
}

}  // namespace tensorferry
