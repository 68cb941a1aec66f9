// The rotary embedding, in every variant that a config's `rope_type` names for the built-in families.
#pragma once
#include "forward/builder.h"

namespace tensorferry {

struct RotarySettings {
  Value scaling;  // config.json's rope_scaling, or null
  double theta = 10000;
  double share = 1;            // the fraction of a head that turns
  double length = 0;           // the model's context, which gives YaRN a factor if `scaling` has none
  double original_length = 0;  // the context before it was scaled
  bool truncates = true;       // whether YaRN's ramp starts and ends at whole indices
};

struct RotaryFrequencies {
  std::vector<float> values;  // radians per position, for each pair of entries that turns
  float gain = 1;             // the factor for cos and sin
};

// Returns the frequencies for a head of `size` values. Those of the type `dynamic` hold only within the
// model's context. Throws Error for an unknown type.
[[nodiscard]] RotaryFrequencies rotary_frequencies(const RotarySettings& settings, std::int64_t size);

class Rotary {
 public:
  Rotary() = default;
  // Rotates `size` values of each head, or the recipe's fraction of them, beginning at `start`. The recipe's
  // `key` says which entries turn together.
  Rotary(Builder& builder, std::int64_t start, std::int64_t size, std::string_view key = "rotary");

  // Each row of `x` consists of heads of `head_size` values.
  void apply(Rows& x, std::int64_t head_size, Pass& pass) const;

 private:
  std::int64_t start_ = 0;
  bool is_interleaved_ = false;  // whether it rotates (2i, 2i + 1) rather than (i, i + half)
  RotaryFrequencies frequencies_;
  std::int64_t longest_ = 0;  // past this many tokens the frequencies would change; 0 if they never do
};

}  // namespace tensorferry
