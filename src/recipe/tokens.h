// Splits an expression or a pattern of axes into words, numbers, quoted strings and operators.
#pragma once
#include <string>
#include <string_view>

#include "tensorferry/error.h"

namespace tensorferry {

class Tokens {
 public:
  // Throws Error if `text` is too long or too deeply nested for a recursive parser.
  Tokens(std::string_view text, std::string where);

  // Returns an empty string at the end of the text.
  [[nodiscard]] std::string_view peek() const { return token_; }
  [[nodiscard]] bool at_word() const;
  std::string_view next();
  // Moves past the next token if it is `token`.
  bool accept(std::string_view token);
  void expect(std::string_view token);

  // Returns the text from the start of `first`, an earlier token, to the end of the last consumed token.
  [[nodiscard]] std::string since(std::string_view first) const { return {first.data(), taken_}; }
  [[nodiscard]] const std::string& where() const { return where_; }
  // Returns the error that the next token is not `wanted`.
  [[nodiscard]] Error unexpected(std::string_view wanted) const;

 private:
  std::string_view text_;
  std::string_view token_;
  const char* taken_ = nullptr;
  std::string where_;
  int brackets_ = 0;  // the number of open brackets
};

}  // namespace tensorferry
