#include "recipe/expression.h"

#include <algorithm>

#include "core/error.h"
#include "core/model_limits.h"
#include "core/text.h"
#include "recipe/tokens.h"
#include "recipe/yaml.h"

namespace tensorferry {
namespace {

using Kind = Expression::Kind;

// Binary operators, from the lowest precedence to the highest. `not` and unary minus precede their levels.
const std::vector<std::vector<std::string_view>> kLevels = {
    {"or"}, {"and"}, {"==", "!=", "<", "<=", ">", ">=", "in"}, {"??"}, {"+", "-"}, {"*", "/", "//", "%"}};
constexpr std::size_t kComparisons = 2;

const std::map<std::string_view, std::size_t> kArities = {{"abs", 1},
                                                          {"any_layer", 1},
                                                          {"find", 2},
                                                          {"len", 1},
                                                          {"log", 1},
                                                          {"max", 2},
                                                          {"min", 2},
                                                          {"round", 1},
                                                          {"shape", 1},
                                                          {"starts_with", 2},
                                                          {"ends_with", 2},
                                                          {"each_layer", 1},
                                                          {"sqrt", 1},
                                                          {"layers_where", 1},
                                                          {"sums_before", 1},
                                                          {"primes", 2},
                                                          {"hash_multipliers", 3},
                                                          {"join", 1}};

Expression constant(Value value, const std::string& where) {
  std::string source = value.plain();
  return {.constant = std::move(value), .source = std::move(source), .where = where};
}

class Parser {
 public:
  Parser(std::string_view text, const std::string& where) : tokens_(text, where) {}

  Expression all() {
    Expression result = conditional();
    tokens_.expect("");
    return result;
  }

 private:
  template <class... Operands>
  Expression call(std::string_view name, std::string_view first, Operands... operands) {
    Expression result{Kind::kCall, std::string(name), {}, {}, tokens_.since(first), tokens_.where()};
    (result.operands.push_back(std::move(operands)), ...);
    return result;
  }

  Expression conditional() {
    const std::string_view first = tokens_.peek();
    Expression value = binary(0);
    if (!tokens_.accept("if")) return value;
    Expression condition = binary(0);
    Expression otherwise = tokens_.accept("else") ? conditional() : constant({}, tokens_.where());
    return call("if", first, std::move(condition), std::move(value), std::move(otherwise));
  }

  Expression binary(std::size_t level) {
    const std::string_view first = tokens_.peek();
    if (level == kComparisons && tokens_.accept("not")) return call("not", first, binary(level));
    if (level == kLevels.size()) {
      if (!tokens_.accept("-")) return postfix();
      return call("-", first, constant(0.0, tokens_.where()), binary(level));
    }
    Expression left = binary(level + 1);
    while (std::ranges::count(kLevels[level], tokens_.peek()) > 0) {
      const std::string_view sign = tokens_.next();
      left = call(sign, first, std::move(left), binary(level + 1));
      if (level == kComparisons) break;  // Python's `a < b < c` would mean something else here.
    }
    return left;
  }

  Expression postfix() {
    const std::string_view first = tokens_.peek();
    Expression value = atom();
    while (true) {
      Expression key;
      if (tokens_.accept(".")) {
        if (!tokens_.at_word()) throw tokens_.unexpected("a field's name");
        key = constant(std::string(tokens_.next()), tokens_.where());
      } else if (tokens_.accept("[")) {
        key = conditional();
        tokens_.expect("]");
      } else {
        return value;
      }
      value = call("index", first, std::move(value), std::move(key));
    }
  }

  Expression items(std::string_view name, std::string_view first, std::string_view close) {
    std::vector<Expression> operands;
    while (!tokens_.accept(close)) {
      if (!operands.empty() && !tokens_.accept(",")) throw tokens_.unexpected(fmt::format("`{}`", close));
      operands.push_back(conditional());
    }
    Expression result = call(name, first);
    result.operands = std::move(operands);
    return result;
  }

  Expression atom() {
    const std::string_view first = tokens_.peek();
    const std::string& where = tokens_.where();
    if (tokens_.accept("[")) return items("list", first, "]");
    if (tokens_.accept("(")) {
      Expression inner = conditional();
      tokens_.expect(")");
      return inner;
    }
    if (first.size() > 1 && (first[0] == '\'' || first[0] == '"'))
      return parse_template(tokens_.next().substr(1, first.size() - 2), where);
    const std::optional<Value> value = parse_constant(first);
    if (!value && !tokens_.at_word()) throw tokens_.unexpected("a value");
    tokens_.next();
    if (value) return constant(*value, where);
    if (!tokens_.accept("(")) return {Kind::kName, std::string(first), {}, {}, std::string(first), where};
    const auto arity = kArities.find(first);
    if (arity == kArities.end()) throw invalid("{}: there is no function `{}`", where, first);
    Expression result = items(first, first, ")");
    if (result.operands.size() != arity->second)
      throw invalid("{}: `{}` takes {}", where, first, counted(arity->second, "argument"));
    return result;
  }

  Tokens tokens_;
};

}  // namespace

bool Expression::mentions(std::string_view variable) const {
  if (kind == Kind::kName) return name == variable;
  return std::ranges::any_of(operands, [&](const Expression& operand) { return operand.mentions(variable); });
}

Expression parse_expression(std::string_view text, const std::string& where) {
  return Parser(text, where).all();
}

Expression parse_template(std::string_view text, const std::string& where) {
  require_at_most(std::ssize(text), kMaxExpressionBytes, "characters in one text", where);
  Expression result{Kind::kCall, "text", {}, {}, std::string(text), where};
  while (!text.empty()) {
    const std::size_t open = std::min(text.find('{'), text.size());
    const std::size_t close = std::min(text.find('}'), text.size());
    if (close < open || (open < close && close == text.size()))
      throw invalid("{}: the braces in `{}` do not pair up", where, printable(result.source));
    if (open > 0) result.operands.push_back(constant(std::string(text.substr(0, open)), where));
    if (open == close) break;
    result.operands.push_back(parse_expression(text.substr(open + 1, close - open - 1), where));
    text.remove_prefix(close + 1);
  }
  return result;
}

}  // namespace tensorferry
