#include "forward/pass.h"

#include <algorithm>
#include <cmath>

#include "kernel/product.h"

namespace tensorferry {

Rows Pass::project(const Rows& x, const Matrix& matrix, std::int64_t first, std::int64_t last) {
  const std::int64_t inputs = matrix.panel_rows();
  const auto at = [&](std::int64_t row, std::int64_t input) {
    return &strips_[(input - input % kStripWidth) * x.count + row * kStripWidth + input % kStripWidth];
  };
  strips_.resize(std::max<std::size_t>(strips_.size(), round_up(inputs, kStripWidth) * x.count));
  for (std::int64_t row = 0; row < x.count; ++row) {
    for (std::int64_t input = 0; input < x.width; input += kStripWidth)
      std::copy_n(&x[row][input], std::min(kStripWidth, x.width - input), at(row, input));
    if (inputs > x.width) *at(row, x.width) = 1;
  }
  // Perturbing each input has the same effect on an output as perturbing each weight.
  jitter(std::span(strips_).first(round_up(inputs, kStripWidth) * x.count), error_of(matrix.name));

  Rows out{x.count, last - first};
  const auto multiply = [&](const std::byte* data, std::int64_t first_panel, std::int64_t last_panel) {
    for_each(last_panel - first_panel, [&](std::int64_t i) {
      const std::int64_t output = (first_panel + i) * kPanelWidth;
      multiply_panel({strips_.data(), x.count, inputs, data + i * matrix.panel_bytes(),
                      matrix.panels.tensor.dtype(), &out.values[output - first], out.width,
                      std::min(kPanelWidth, last - output)});
    });
  };
  Weights::read(matrix, first / kPanelWidth, ceil_div(last, kPanelWidth), multiply);
  add_noise(out.values);
  return out;
}

Rows Pass::normed(Rows x, const Norm& norm) {
  if (norm.size == 0) return x;
  for_each(x.count, [&](std::int64_t row) {
    for (std::int64_t start = 0; start < x.width; start += norm.size)
      normalize(x[row].subspan(start, norm.size), norm);
  });
  add_noise(x.values, norm.scale != nullptr ? norm.scale->name() : "");
  return x;
}

void Pass::add_noise(std::span<float> values, const std::string& name) {
  const std::size_t clean = values.size() / positions.size() * noise_.clean_rows;
  jitter(values.subspan(clean), std::hypot(noise_.activations, error_of(name)));
}

void Pass::jitter(std::span<float> values, float error) {
  if (error == 0) return;
  constexpr float kHalfRange = static_cast<float>(std::minstd_rand::max()) / 2;
  for (float& value : values) value *= 1 + error * (static_cast<float>(random_()) / kHalfRange - 1);
}

float Pass::error_of(const std::string& name) const {
  const auto found = noise_.weights.find(name);
  return found == noise_.weights.end() ? 0 : found->second;
}

void normalize(std::span<float> values, const Norm& norm) {
  float squares = 0;
  dot_each({values.data(), 1, std::ssize(values), 0}, values.data(), &squares);
  scale(values, 1 / std::sqrt(squares / static_cast<float>(values.size()) + norm.epsilon));
  if (norm.scale == nullptr) return;
  for (std::size_t i = 0; i < values.size(); ++i) values[i] *= norm.scale->values[i] + norm.offset;
}

}  // namespace tensorferry
