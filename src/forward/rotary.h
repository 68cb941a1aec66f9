// The rotary embedding, in every variant that a config's `rope_type` names for the built-in families.
#pragma once
#include "forward/builder.h"

namespace tensorferry {

class Rotary {
 public:
  Rotary() = default;
  // Rotates `size` values of each head, or the recipe's fraction of them, beginning at `start`.
  Rotary(Builder& builder, std::int64_t start, std::int64_t size);

  // Each row of `x` consists of heads of `head_size` values.
  void apply(Rows& x, std::int64_t head_size, Pass& pass) const;

 private:
  std::int64_t start_ = 0;
  bool is_interleaved_ = false;  // whether it rotates (2i, 2i + 1) rather than (i, i + half)
  std::vector<float> frequencies_;
  float gain_ = 1;
  std::int64_t longest_ = 0;  // past this many tokens the frequencies would change; 0 if they never do
};

}  // namespace tensorferry
