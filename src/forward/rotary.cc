#include "forward/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/error.h"
#include "core/text.h"

namespace tensorferry {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

struct Scaling {
  Value fields;
  double theta;
  double original_length;
  double factor;

  [[nodiscard]] double get(std::string_view key, double absent) const {
    const double value = fields[key].number().value_or(0);
    return value != 0 ? value : absent;
  }

  // Interpolates a frequency by `share` of the way to its scaled value.
  void stretch(float& frequency, double share) const {
    share = std::clamp(share, 0.0, 1.0);
    frequency = static_cast<float>(frequency * (1 - share + share / factor));
  }
};

std::string type_of(const Value& fields) {
  const Value named = fields[fields["rope_type"].is_null() ? "type" : "rope_type"];
  return named.is_null() ? "default" : named.plain();
}

void scale_by_wavelength(std::span<float> frequencies, const Scaling& scaling) {
  const double low = scaling.get("low_freq_factor", 1);
  const double high = scaling.get("high_freq_factor", 4);
  for (float& frequency : frequencies)
    scaling.stretch(frequency, (high - scaling.original_length * frequency / kTurn) / (high - low));
}

// Applies YaRN to the frequencies, and returns the factor for cos and sin.
double scale_as_yarn(std::span<float> frequencies, const Scaling& scaling, bool truncates) {
  const auto half = static_cast<double>(frequencies.size());
  const auto index_with = [&](double turns) {
    return half * std::log(scaling.original_length / (turns * kTurn)) / std::log(scaling.theta);
  };
  const double fast = index_with(scaling.get("beta_fast", 32));
  const double slow = index_with(scaling.get("beta_slow", 1));
  const double low = std::max(truncates ? std::floor(fast) : fast, 0.0);
  const double high = std::min(truncates ? std::ceil(slow) : slow, 2 * half - 1);
  for (std::size_t i = 0; i < frequencies.size(); ++i)
    scaling.stretch(frequencies[i], (static_cast<double>(i) - low) / (high == low ? 0.001 : high - low));

  const auto gain = [&](double mscale) { return 1 + 0.1 * mscale * std::log(std::max(scaling.factor, 1.0)); };
  const double own = scaling.get("mscale", 0);
  const double all = scaling.get("mscale_all_dim", 0);
  return scaling.get("attention_factor", own != 0 && all != 0 ? gain(own) / gain(all) : gain(1));
}

}  // namespace

RotaryFrequencies rotary_frequencies(const RotarySettings& settings, std::int64_t size) {
  const Value& fields = settings.scaling;
  const std::string type = type_of(fields);
  const double absent_factor = type == "yarn" ? settings.length / settings.original_length : 1;
  const Scaling scaling{fields, settings.theta, settings.original_length,
                        fields["factor"].number().value_or(absent_factor)};

  // The `proportional` type spaces its frequencies over the whole head, and zeroes those past its fraction.
  const double share = std::clamp(settings.share, 0.0, 1.0);
  const auto turned = static_cast<std::int64_t>(static_cast<double>(size) * share);
  const std::int64_t spread = type == "proportional" ? size : turned;
  RotaryFrequencies result;
  result.values.resize(spread / 2);
  for (std::int64_t i = 0; i < turned / 2; ++i) {
    // This computes in float32, as training did.
    result.values[i] = 1 / std::pow(static_cast<float>(scaling.theta),
                                    static_cast<float>(2 * i) / static_cast<float>(spread));
  }

  if (type == "linear" || type == "proportional") {
    for (float& frequency : result.values) scaling.stretch(frequency, 1);
  } else if (type == "llama3") {
    scale_by_wavelength(result.values, scaling);
  } else if (type == "yarn") {
    result.gain = static_cast<float>(scale_as_yarn(result.values, scaling, settings.truncates));
  } else if (type != "default" && type != "dynamic") {
    throw invalid("the forward pass has no rotary embedding of the type {}", printable(type));
  }
  return result;
}

Rotary::Rotary(Builder& builder, std::int64_t start, std::int64_t size, std::string_view key)
    : start_(start) {
  if (!builder.flag(key)) return;
  is_interleaved_ = builder.choice(key, {"halves", "pairs"}) == 1;
  const double length = builder.number("rope_length");
  const RotarySettings settings{.scaling = builder.value("rope"),
                                .theta = builder.number("rope_theta", 10000),
                                .share = builder.number("rotated_share", 1),
                                .length = length,
                                .original_length = builder.number("rope_original_length", length),
                                .truncates = builder.flag("rope_truncate")};
  frequencies_ = rotary_frequencies(settings, size);
  if (type_of(settings.scaling) == "dynamic") longest_ = static_cast<std::int64_t>(length);
}

void Rotary::apply(Rows& x, std::int64_t head_size, Pass& pass) const {
  if (longest_ > 0 && std::ranges::max(pass.positions) >= longest_)
    throw invalid("the forward pass follows a dynamic rotary embedding only up to {} tokens", longest_);
  const std::int64_t half = std::ssize(frequencies_.values);
  pass.for_each(x.count, [&](std::int64_t row) {
    for (std::int64_t i = 0; i < half; ++i) {
      const float angle = static_cast<float>(pass.positions[row]) * frequencies_.values[i];
      const float cos = frequencies_.gain * std::cos(angle);
      const float sin = frequencies_.gain * std::sin(angle);
      for (std::int64_t at = start_ + (is_interleaved_ ? 2 * i : i); at < x.width; at += head_size) {
        float& a = x[row][at];
        float& b = x[row][at + (is_interleaved_ ? 1 : half)];
        std::tie(a, b) = std::pair(a * cos - b * sin, b * cos + a * sin);
      }
    }
  });
  pass.add_noise(x.values);
}

}  // namespace tensorferry
