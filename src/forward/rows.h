// Activations: a row of float32 values for each token.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

namespace tensorferry {

struct Rows {
  std::int64_t count = 0;
  std::int64_t width = 0;
  std::vector<float> values = std::vector<float>(count * width);

  [[nodiscard]] std::span<float> operator[](std::int64_t row) {
    return std::span(values).subspan(row * width, width);
  }
  [[nodiscard]] std::span<const float> operator[](std::int64_t row) const {
    return std::span(values).subspan(row * width, width);
  }

  [[nodiscard]] Rows between(std::int64_t first, std::int64_t last) const {
    return {last - first, width, {values.begin() + first * width, values.begin() + last * width}};
  }

  [[nodiscard]] bool is_finite() const {
    return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
  }

  void operator+=(const Rows& other) {
    for (std::size_t i = 0; i < values.size(); ++i) values[i] += other.values[i];
  }
};

inline void scale(std::span<float> values, float factor) {
  for (float& value : values) value *= factor;
}

}  // namespace tensorferry
