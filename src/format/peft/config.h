// Parses a PEFT adapter's adapter_config.json.
#pragma once
#include <cmath>
#include <memory>

#include "core/value.h"

namespace tensorferry::lora {

// A LoRA alpha is at most this: far above any in use, and far below where float32 overflows.
inline constexpr double kMaxAlpha = 1e9;

[[nodiscard]] inline bool is_alpha(const Value& value) {
  return !value.is_bool() && std::abs(value.number().value_or(HUGE_VAL)) <= kMaxAlpha;
}

class PeftConfig {
 public:
  PeftConfig() = default;
  // Throws Error for anything but plain LoRA. `file` is for errors.
  PeftConfig(const std::string& text, const std::string& file);

  [[nodiscard]] const Value& fields() const { return fields_; }
  [[nodiscard]] Value operator[](std::string_view key) const { return fields_[key]; }

  // Returns a module's rank from `rank_pattern`, or else `r`. Returns 0 if neither gives one.
  [[nodiscard]] double rank_of(const std::string& module) const;
  // Returns a module's alpha from `alpha_pattern`, or nullopt if no pattern matches.
  [[nodiscard]] std::optional<double> own_alpha_of(const std::string& module) const;

 private:
  class Patterns;

  Value fields_;
  std::shared_ptr<const Patterns> ranks_, alphas_;  // null where there are none
};

}  // namespace tensorferry::lora
