// What verify and generate found, as text for people.
#pragma once
#include "cli/tokenizer.h"
#include "tensorferry/generate.h"
#include "tensorferry/verify.h"

namespace tensorferry::cli {

[[nodiscard]] std::string render(const VerifyReport& report);
// What follows the tokens, which were shown as they came.
[[nodiscard]] std::string render(const GenerateReport& report);

// Gives what to show for each new token: its text, or without a tokenizer its id.
class TokenEcho {
 public:
  explicit TokenEcho(const Tokenizer* tokenizer) : tokenizer_(tokenizer) {}
  [[nodiscard]] std::string next(std::int64_t id);

 private:
  const Tokenizer* tokenizer_;
  std::vector<std::int64_t> ids_;
  std::size_t shown_ = 0;
};

}  // namespace tensorferry::cli
