#include "recipe/scope.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "core/lists.h"
#include "core/model_limits.h"
#include "core/text.h"
#include "recipe/hashing.h"

namespace tensorferry {
namespace {

// Limits the size of a list or a string that an expression builds.
constexpr std::int64_t kMaxBuiltSteps = 1000;

// Returns the cost, in steps, of traversing all of `value`.
std::int64_t steps_in(const Value& value) {
  constexpr std::int64_t kBytesInStep = 16;
  std::int64_t steps = 1 + (value.text() != nullptr ? std::ssize(*value.text()) / kBytesInStep : 0);
  for (const Value& item : value.list()) steps += steps_in(item);
  for (const auto& [key, item] : value.map()) steps += std::ssize(key) / kBytesInStep + steps_in(item);
  return steps;
}

std::string shown(const Value& value) { return printable(value.json().substr(0, 100)); }

// A number picks from a list, from the letters of a text, or from a map whose keys are numerals ("05").
Value item_of(const Value& container, const Value& key) {
  if (key.text() != nullptr) return container[*key.text()];
  const std::int64_t position = key.integer().value_or(-1);
  if (position >= 0 && position < std::ssize(container.list())) return container.list()[position];
  if (const std::string* text = container.text();
      text != nullptr && position >= 0 && position < std::ssize(*text))
    return text->substr(position, 1);
  for (const auto& [name, value] : container.map()) {
    if (parse_index(name) == position) return value;
  }
  return {};
}

Value sums_before(const Value& numbers) {
  double sum = 0;
  return mapped(numbers.list(), [&](const Value& number) {
    const Value before(std::exchange(sum, sum + number.number().value_or(0)));
    const std::optional<std::int64_t> integer = before.integer();
    return integer ? Value(*integer) : before;
  });
}

Value position_in(const Value& list, const Value& item) {
  const auto found = std::ranges::find(list.list(), item);
  return found == list.list().end() ? Value() : Value(std::int64_t{found - list.list().begin()});
}

}  // namespace

void Scope::set(const std::string& name, Value value) {
  given_[name] = std::move(value);
  known_.clear();
}

void Scope::set_shapes(std::function<Value(const std::string&)> shapes) {
  shapes_ = std::move(shapes);
  known_.clear();
}

Value Scope::variable(const std::string& name, const std::string& where) {
  if (const auto found = indices_.find(name); found != indices_.end()) {
    used_index_ = true;
    return found->second;
  }
  for (const Value::Map* values : {&given_, &known_}) {
    if (const auto found = values->find(name); found != values->end()) return found->second;
  }
  const auto definition = definitions_->find(name);
  if (definition == definitions_->end())
    throw invalid("{}: `{}` has a value only in a rule that has {{{}}} in its name", where, name, name);
  const bool used_before = std::exchange(used_index_, false);
  Value value = evaluate(definition->second);
  if (!used_index_) known_[name] = value;
  used_index_ |= used_before;
  return value;
}

Value Scope::evaluate(const Expression& expression) {
  if (expression.kind == Expression::Kind::kConstant) return expression.constant;
  if (++depth_ > kMaxEvaluationDepth) {
    throw invalid("{}: `{}` is defined by itself, or through more than {} others", expression.where,
                  printable(expression.source), kMaxEvaluationDepth);
  }
  Value value = expression.kind == Expression::Kind::kName ? variable(expression.name, expression.where)
                                                           : call(expression);
  --depth_;
  spend(value.text() != nullptr ? steps_in(value) : 1, expression);
  return value;
}

void Scope::spend(std::int64_t steps, const Expression& expression) {
  if ((*steps_ += steps) <= kMaxEvaluationSteps) return;
  throw invalid("{}: working out the model takes more than {} steps", expression.where, kMaxEvaluationSteps);
}

Value Scope::traversed(const Expression& expression) {
  Value value = evaluate(expression);
  spend(steps_in(value), expression);
  return value;
}

std::string Scope::explained(const Expression& expression) const {
  const auto found = definitions_->find(expression.source);
  const std::string text = "`" + printable(expression.source) + "`";
  return found == definitions_->end() ? text : fmt::format("{} ({})", text, printable(found->second.source));
}

double Scope::number(const Expression& expression) {
  const Value value = evaluate(expression);
  if (const auto number = value.number(); number && std::isfinite(*number)) return *number;
  throw invalid("{} is {}, but {} needs a number", explained(expression), shown(value), expression.where);
}

std::int64_t Scope::integer(const Expression& expression, std::int64_t least, std::int64_t most) {
  const Value value = evaluate(expression);
  if (const auto n = value.integer(); n && !value.is_bool() && *n >= least && *n <= most) return *n;
  throw invalid("{} is {}, but {} needs a whole number from {} to {}", explained(expression), shown(value),
                expression.where, least, most);
}

std::int64_t Scope::count(const std::string& index) {
  return index == kLayer ? integer(counts_->at(index), 1, kMaxLayers)
                         : integer(counts_->at(index), 0, kMaxModelTensors);
}

void Scope::for_each(const std::string& index, const std::function<void()>& action, std::int64_t further) {
  const std::int64_t values = count(index) + further;
  spend(values, counts_->at(index));
  const Value::Map before = indices_;
  const bool used_before = used_index_;
  for (std::int64_t i = 0; i < values; ++i) {
    indices_[index] = i;
    action();
  }
  indices_ = before;
  used_index_ = used_before || !before.empty();
}

Value Scope::call(const Expression& expression) {
  const std::string& name = expression.name;
  const auto operand = [&](std::size_t i) { return evaluate(expression.operands[i]); };
  const auto all_of = [&](std::size_t i) { return traversed(expression.operands[i]); };
  if (name == "index") {
    const Value container = operand(0);
    const Value key = operand(1);
    if (key.text() == nullptr) spend(std::ssize(container.map()), expression);
    return item_of(container, key);
  }
  if (name == "if") return operand(operand(0).is_true() ? 1 : 2);
  if (name == "not") return !operand(0).is_true();
  if (name == "and" || name == "or" || name == "??") {
    Value left = operand(0);
    const bool settled = name == "??" ? !left.is_null() : left.is_true() == (name == "or");
    return settled ? left : operand(1);
  }
  if (name == "==" || name == "!=") return (all_of(0) == all_of(1)) == (name == "==");
  if (name == "in") return !position_in(all_of(1), operand(0)).is_null();
  if (name == "find") return position_in(all_of(0), operand(1));
  if (name == "starts_with") return all_of(0).plain().starts_with(all_of(1).plain());
  if (name == "ends_with") return all_of(0).plain().ends_with(all_of(1).plain());
  if (name == "shape") return shapes_(all_of(0).plain());
  if (name == "join") {
    const Value items = all_of(0);
    std::string joined;
    for (const Value& item : items.list()) joined += item.plain();
    return joined;
  }
  if (name == "len") {
    const Value value = operand(0);
    return std::int64_t{std::ssize(value.list()) + std::ssize(value.map())};
  }
  if (name == "any_layer") {
    bool found = false;
    for_each(kLayer, [&] { found = found || operand(0).is_true(); });
    return found;
  }
  if (name == "layers_where") {
    Value::List layers;
    for_each(kLayer, [&] {
      if (operand(0).is_true()) layers.push_back(indices_.at(kLayer));
    });
    return layers;
  }
  if (name == "sums_before") return sums_before(all_of(0));
  const auto whole = [&](std::size_t i, std::int64_t least, std::int64_t most) {
    return integer(expression.operands[i], least, most);
  };
  if (name == "primes") {
    constexpr std::int64_t kStepsInPrime = 1000;
    spend(whole(1, 1, kMaxHashHeads) * kStepsInPrime, expression);
    return primes_from(whole(0, 0, kMaxHashRows), whole(1, 1, kMaxHashHeads));
  }
  if (name == "hash_multipliers")
    return hash_multipliers(whole(0, 0, INT64_MAX), whole(1, 1, kMaxHashRows), whole(2, 1, kMaxHashHeads));
  if (name == "each_layer") {
    Value::List values;
    for_each(kLayer, [&] { values.push_back(all_of(0)); });
    return values;
  }
  return name == "list" || name == "text" ? build(expression) : arithmetic(expression);
}

Value Scope::build(const Expression& expression) {
  Value::List items;
  std::int64_t steps = 0;
  for (const Expression& item : expression.operands) {
    steps += steps_in(items.emplace_back(traversed(item)));
    if (steps > kMaxBuiltSteps)
      throw invalid("{}: this gives too long a {}", expression.where, expression.name);
  }
  if (expression.name == "list") return items;
  std::string joined;
  for (const Value& item : items) joined += item.plain();
  return joined;
}

Value Scope::arithmetic(const Expression& expression) {
  const std::string& name = expression.name;
  const double a = number(expression.operands[0]);
  const double b = expression.operands.size() > 1 ? number(expression.operands[1]) : 0;
  if (name == "<") return a < b;
  if (name == "<=") return a <= b;
  if (name == ">") return a > b;
  if (name == ">=") return a >= b;
  using Operation = double (*)(double, double);
  static const std::map<std::string_view, Operation> kOperations = {
      {"+", [](double x, double y) { return x + y; }},
      {"-", [](double x, double y) { return x - y; }},
      {"*", [](double x, double y) { return x * y; }},
      {"/", [](double x, double y) { return x / y; }},
      {"//", [](double x, double y) { return std::floor(x / y); }},
      {"%", [](double x, double y) { return x - y * std::floor(x / y); }},
      {"min", [](double x, double y) { return std::min(x, y); }},
      {"max", [](double x, double y) { return std::max(x, y); }},
      {"abs", [](double x, double) { return std::abs(x); }},
      {"log", [](double x, double) { return std::log(x); }},
      {"round", [](double x, double) { return std::round(x); }},
      {"sqrt", [](double x, double) { return std::sqrt(x); }}};
  const double result = kOperations.at(name)(a, b);
  if (!std::isfinite(result)) {
    const Expression& last = expression.operands.back();
    throw invalid("{} is {}, so `{}` at {} has no value", explained(last), shown(evaluate(last)),
                  printable(expression.source), expression.where);
  }
  const std::optional<std::int64_t> integer = Value(result).integer();
  return integer ? Value(*integer) : Value(result);
}

}  // namespace tensorferry
