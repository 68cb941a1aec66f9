// adapter_config.json.
#pragma once
#include <algorithm>
#include <memory>

#include "core/value.h"

namespace tensorferry::lora {

[[nodiscard]] inline bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

class PeftConfig {
 public:
  PeftConfig() = default;
  // Throws Error for anything but plain LoRA. `file` is for errors.
  PeftConfig(const std::string& text, const std::string& file);

  [[nodiscard]] const Value& fields() const { return fields_; }
  [[nodiscard]] Value operator[](std::string_view key) const { return fields_[key]; }

  // By `rank_pattern`, or else `r`; 0 if neither tells.
  [[nodiscard]] double rank_of(const std::string& module) const;
  // By `alpha_pattern`.
  [[nodiscard]] std::optional<double> own_alpha_of(const std::string& module) const;

 private:
  class Patterns;

  Value fields_;
  std::shared_ptr<const Patterns> ranks_, alphas_;  // null where there are none
};

}  // namespace tensorferry::lora
