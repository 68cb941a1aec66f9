// Parses the expressions of a recipe. scope.h evaluates them.
#pragma once
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/value.h"

namespace tensorferry {

struct Expression {
  enum class Kind : std::uint8_t {
    kConstant,
    kName,
    kCall,  // a function, an operator, "if", "list", "index" or "text"
  };

  Kind kind = Kind::kConstant;
  std::string name;
  Value constant;
  std::vector<Expression> operands;
  std::string source;  // its own text
  std::string where;   // "file:line"

  // Returns false for an expression that the recipe omits.
  explicit operator bool() const { return !where.empty(); }
  [[nodiscard]] bool mentions(std::string_view variable) const;
};

using Definitions = std::map<std::string, Expression, std::less<>>;

// These throw Error, which starts with `where`.
[[nodiscard]] Expression parse_expression(std::string_view text, const std::string& where);
// Parses text with expressions in braces, such as `model.layers.{layer}.mlp`. Its pieces become the operands
// of a call of "text".
[[nodiscard]] Expression parse_template(std::string_view text, const std::string& where);

}  // namespace tensorferry
