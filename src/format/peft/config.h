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

  // These return a module's value from `rank_pattern` or `alpha_pattern`, or nullopt if no pattern matches.
  [[nodiscard]] std::optional<double> own_rank_of(const std::string& module) const;
  [[nodiscard]] std::optional<double> own_alpha_of(const std::string& module) const;

  // Returns whether lora_B of the fused experts `parameter` has each expert's columns together, as Unsloth
  // could train it, and not PEFT's order. Throws Error if that is not known.
  [[nodiscard]] bool groups_by_expert(const std::string& parameter) const;

 private:
  class Patterns;

  Value fields_;
  std::shared_ptr<const Patterns> ranks_, alphas_;  // null where there are none
};

}  // namespace tensorferry::lora
