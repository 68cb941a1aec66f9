// Evaluates a recipe's expressions for one config.
#pragma once
#include <functional>

#include "recipe/expression.h"

namespace tensorferry {

inline constexpr const char* kLayer = "layer";
// This index counts the multi-token-prediction layers, over which the rules for kLayer go on.
inline constexpr const char* kPrediction = "prediction";

// Every Error that it throws names the recipe's file and line.
class Scope {
 public:
  // `definitions` and `counts` outlive the scope. `counts` says how many values each index has.
  Scope(const Definitions& definitions, const Definitions& counts)
      : definitions_(&definitions), counts_(&counts) {}

  // Gives `name` a value, in place of any definition.
  void set(const std::string& name, Value value);
  // Sets the function behind shape(), which returns the shape of one of the checkpoint's tensors, or null.
  void set_shapes(std::function<Value(const std::string&)> shapes);

  [[nodiscard]] Value evaluate(const Expression& expression);
  // Evaluates for a caller that will traverse the whole value, and charges that to the step budget.
  [[nodiscard]] Value traversed(const Expression& expression);
  [[nodiscard]] Value variable(const std::string& name, const std::string& where);
  // An omitted condition is true.
  [[nodiscard]] bool holds(const Expression& condition) {
    return !condition || evaluate(condition).is_true();
  }
  [[nodiscard]] std::string text(const Expression& expression) { return traversed(expression).plain(); }
  [[nodiscard]] double number(const Expression& expression);
  [[nodiscard]] std::int64_t integer(const Expression& expression, std::int64_t least, std::int64_t most);
  [[nodiscard]] std::int64_t count(const std::string& index);

  // Calls `action` with `index` set to each of its values, and to `further` more after them.
  void for_each(const std::string& index, const std::function<void()>& action, std::int64_t further = 0);

 private:
  void spend(std::int64_t steps, const Expression& expression);
  Value call(const Expression& expression);
  Value build(const Expression& expression);
  Value arithmetic(const Expression& expression);
  [[nodiscard]] std::string explained(const Expression& expression) const;

  const Definitions* definitions_;
  const Definitions* counts_;
  std::function<Value(const std::string&)> shapes_;
  Value::Map given_;
  Value::Map indices_;
  Value::Map known_;  // the values of definitions that depend on no index
  bool used_index_ = false;
  int depth_ = 0;
  std::shared_ptr<std::int64_t> steps_ = std::make_shared<std::int64_t>();  // copies draw on one budget
};

}  // namespace tensorferry
