#include "recipe/tokens.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "core/model_limits.h"
#include "core/text.h"
#include "recipe/yaml.h"

namespace tensorferry {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }

std::size_t token_length(std::string_view text) {
  if (text.empty()) return 0;
  if (is_letter(text[0]))
    return std::ranges::find_if(text, [](char c) { return !is_letter(c) && !is_digit(c); }) - text.begin();
  if (double number = 0; is_digit(text[0]))
    return std::from_chars(text.data(), text.data() + text.size(), number).ptr - text.data();
  if (text[0] == '\'' || text[0] == '"') {
    const std::size_t close = text.find(text[0], 1);
    return close == std::string_view::npos ? 1 : close + 1;
  }
  for (const char* sign : {"==", "!=", "<=", ">=", "//", "??", "->"}) {
    if (text.starts_with(sign)) return 2;
  }
  return 1;
}

}  // namespace

Tokens::Tokens(std::string_view text, std::string where)
    : text_(text), token_(text.substr(0, 0)), where_(std::move(where)) {
  require_at_most(std::ssize(text), kMaxExpressionBytes, "characters in one expression", where_);
  next();
}

bool Tokens::at_word() const { return !token_.empty() && is_letter(token_[0]); }

std::string_view Tokens::next() {
  const std::string_view token = token_;
  if (token == ")" || token == "]") --brackets_;
  if (token == "(" || token == "[")
    require_at_most(++brackets_, kMaxRecipeNesting, "nested brackets", where_);
  taken_ = token.data() + token.size();
  std::string_view rest = text_.substr(taken_ - text_.data());
  rest.remove_prefix(std::min(rest.find_first_not_of(" \t\r\n"), rest.size()));
  token_ = rest.substr(0, token_length(rest));
  return token;
}

bool Tokens::accept(std::string_view token) {
  if (token_ != token) return false;
  next();
  return true;
}

void Tokens::expect(std::string_view token) {
  if (!accept(token)) throw unexpected(token.empty() ? "the end" : fmt::format("`{}`", token));
}

Error Tokens::unexpected(std::string_view wanted) const {
  return invalid("{}: expected {} but found {} in `{}`", where_, wanted,
                 token_.empty() ? "the end" : "`" + printable(token_) + "`", printable(text_));
}

}  // namespace tensorferry
