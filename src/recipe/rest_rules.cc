#include "recipe/rest_rules.h"

#include <algorithm>
#include <array>
#include <limits>
#include <optional>

#include "core/lists.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kMaxRestRepeats = 1 << 16;

void visit_name(const std::string& name, const RestRule& rule, Scope& scope, const RestVisitor& visit) {
  for (const RestRule& member : rule.members) visit_rest(member, scope, visit, name + ".");
  if (!rule.members.empty()) return;
  const Value::List shape = mapped(rule.shape, [&](const Expression& size) {
    const bool is_any = size.kind == Expression::Kind::kConstant && size.constant.is_null();
    return is_any ? Value() : Value(scope.integer(size, 0, std::numeric_limits<std::int64_t>::max()));
  });
  visit(rule.is_module ? name + ".weight" : name, shape);
  if (rule.bias && scope.holds(rule.bias)) visit(name + ".bias", {shape.front()});
}

}  // namespace

RestRule read_rest_rule(const Yaml& node, const ExpressionParser& formula, const ExpressionParser& text) {
  node.allow_only({"when", "let", "for", "hf", "shape", "weight", "bias", "tensors"});
  RestRule rule{.is_module = node.find("weight") != nullptr};
  if (const Yaml* when = node.find("when")) rule.when = formula(*when);
  if (const Yaml* bias = node.find("bias")) rule.bias = formula(*bias);
  for (const Yaml& entry : node.entries("let")) rule.let.emplace_back(entry.key, formula(entry));
  for (const Yaml& entry : node.entries("for")) rule.repeats.emplace_back(entry.key, formula(entry));
  for (const Yaml& name : node.items("hf")) rule.hf.push_back(text(name));
  for (const Yaml& size : node.items(rule.is_module ? "weight" : "shape"))
    rule.shape.push_back(formula(size));
  for (const Yaml& member : node.items("tensors"))
    rule.members.push_back(read_rest_rule(member, formula, text));

  if (std::ranges::count(std::array{node.find("shape") != nullptr, rule.is_module, !rule.members.empty()},
                         true) != 1)
    throw node.error("an entry of `rest` has one of `shape`, `weight` and `tensors`");
  if (rule.hf.empty() && (rule.members.empty() || !rule.repeats.empty())) throw node.error("`hf` is missing");
  if (rule.bias && (!rule.is_module || rule.shape.empty())) throw node.error("`bias` needs a `weight`");
  if (rule.repeats.size() > 1) throw node.error("`for` takes one index");
  return rule;
}

std::vector<std::string> variables_of(const RestRule& rule) {
  std::vector<std::string> names;
  for (const RestRule::Variables* variables : {&rule.let, &rule.repeats}) {
    for (const auto& variable : *variables) names.push_back(variable.first);
  }
  for (const RestRule& member : rule.members) append(names, variables_of(member));
  return names;
}

void visit_rest(const RestRule& rule, Scope& outer, const RestVisitor& visit, const std::string& prefix) {
  // Even a constant condition costs a step, so that the scope's budget bounds every loop.
  if (rule.when && !outer.traversed(rule.when).is_true()) return;
  std::optional<Scope> own;
  Scope& scope = rule.let.empty() && rule.repeats.empty() ? outer : own.emplace(outer);
  for (const auto& [name, value] : rule.let) scope.set(name, scope.traversed(value));
  if (rule.hf.empty()) {
    for (const RestRule& member : rule.members) visit_rest(member, scope, visit, prefix);
  }
  const std::int64_t count =
      rule.repeats.empty() ? 1 : scope.integer(rule.repeats[0].second, 0, kMaxRestRepeats);
  for (std::int64_t number = 0; number < count; ++number) {
    if (!rule.repeats.empty()) scope.set(rule.repeats[0].first, number);
    for (const Expression& name : rule.hf) visit_name(prefix + scope.text(name), rule, scope, visit);
  }
}

}  // namespace tensorferry
