// A recipe's `rest`: the Hugging Face tensors that a config calls for, and that MaxText has no place for.
#pragma once
#include <functional>

#include "recipe/scope.h"
#include "recipe/yaml.h"

namespace tensorferry {

// Describes a tensor, a module with a weight, or a group of further rules.
struct RestRule {
  using Variables = std::vector<std::pair<std::string, Expression>>;

  Expression when;
  Variables let;
  Variables repeats;  // holds one index and its count, or nothing
  std::vector<Expression> hf;
  std::vector<Expression> shape;
  bool is_module = false;  // `shape` is that of the module's weight
  Expression bias;
  std::vector<RestRule> members;
};

// `formula` and `text` parse a node as an expression and as a name.
using ExpressionParser = std::function<Expression(const Yaml&)>;
[[nodiscard]] RestRule read_rest_rule(const Yaml& node, const ExpressionParser& formula,
                                      const ExpressionParser& text);

// Returns the variables that `rule` and its members define.
[[nodiscard]] std::vector<std::string> variables_of(const RestRule& rule);

// Receives a tensor's name, and its shape, in which a null stands for any size.
using RestVisitor = std::function<void(const std::string& name, const Value::List& shape)>;
void visit_rest(const RestRule& rule, Scope& outer, const RestVisitor& visit, const std::string& prefix = "");

}  // namespace tensorferry
