#include "recipe/axes.h"

#include <algorithm>

#include "core/error.h"
#include "core/lists.h"
#include "core/model_limits.h"
#include "core/text.h"
#include "recipe/tokens.h"
#include "recipe/yaml.h"
#include "view/views.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kMaxValues = kMaxTensorBytes / 8;  // for the widest float type

using Names = std::vector<std::string>;

Pattern parse_product(Tokens& tokens) {
  Pattern product;
  while (true) {
    if (tokens.at_word() || parse_index(tokens.peek()).value_or(0) > 0) {
      product.push_back({.name = std::string(tokens.next())});
    } else if (tokens.accept("(")) {
      Axis& group = product.emplace_back();
      do group.terms.push_back(parse_product(tokens));
      while (tokens.accept("+"));
      tokens.expect(")");
    } else if (product.empty()) {
      throw tokens.unexpected("an axis");
    } else {
      return product;
    }
  }
}

std::vector<Pattern> parse_side(Tokens& tokens) {
  std::vector<Pattern> side;
  do side.push_back(parse_product(tokens));
  while (tokens.accept(","));
  return side;
}

// Removes all parentheses except around sums, and every 1 that is not a term of a sum.
Pattern flattened(const Pattern& pattern) {
  Pattern flat;
  for (const Axis& axis : pattern) {
    if (axis.terms.size() == 1) {
      std::ranges::move(flattened(axis.terms[0]), std::back_inserter(flat));
    } else if (axis.name != "1") {
      flat.push_back(axis);
    }
  }
  return flat;
}

// Returns the index of the first sum, or the pattern's size.
int first_sum(const Pattern& flat) {
  return std::ranges::find_if(flat, [](const Axis& axis) { return !axis.terms.empty(); }) - flat.begin();
}

Pattern with_term(Pattern flat, int sum, const Pattern& term) {
  flat[sum] = {.terms = {term}};
  return flat;
}

Names names_of(const Pattern& flat) {
  Names names;
  for (const Axis& axis : flat) names.push_back(axis.name);
  return names;
}

void list_pieces(const Pattern& pattern, std::vector<Names>& pieces) {
  const Pattern flat = flattened(pattern);
  const int sum = first_sum(flat);
  if (sum == std::ssize(flat)) return pieces.push_back(names_of(flat));
  for (const Pattern& term : flat[sum].terms) {
    if (std::ssize(pieces) <= kMaxRulePieces) list_pieces(with_term(flat, sum, term), pieces);
  }
}

// A double cannot overflow, and is exact up to the largest tensor.
double size_of(const Axis& axis, const AxisSizes& sizes) {
  if (axis.terms.empty()) {
    const std::optional<std::int64_t> number = parse_index(axis.name);
    return static_cast<double>(number ? *number : sizes.at(axis.name));
  }
  double sum = 0;
  for (const Pattern& term : axis.terms) {
    double product = 1;
    for (const Axis& factor : term) product *= size_of(factor, sizes);
    sum += product;
  }
  return sum;
}

struct NamedPiece {
  Tensor tensor;
  Names axes;
};

void cut(const Tensor& whole, const Pattern& pattern, const AxisSizes& sizes,
         std::vector<NamedPiece>& pieces) {
  const Pattern flat = flattened(pattern);
  const Tensor tensor = reshape(whole, shape_of(flat, sizes));
  const int sum = first_sum(flat);
  if (sum == std::ssize(flat)) return pieces.push_back({tensor, names_of(flat)});
  std::int64_t start = 0;
  for (const Pattern& term : flat[sum].terms) {
    const std::int64_t stop = start + volume(shape_of(term, sizes));
    cut(slice(tensor, sum, start, stop), with_term(flat, sum, term), sizes, pieces);
    start = stop;
  }
}

// Takes the pieces that it needs from the front of `pieces`.
Tensor assemble(const Pattern& pattern, const AxisSizes& sizes, std::span<const NamedPiece>& pieces) {
  const Pattern flat = flattened(pattern);
  const int sum = first_sum(flat);
  Tensor tensor;
  if (sum == std::ssize(flat)) {
    const NamedPiece& piece = pieces.front();
    pieces = pieces.subspan(1);
    std::vector<int> order;
    for (const Axis& axis : flat)
      order.push_back(std::ranges::find(piece.axes, axis.name) - piece.axes.begin());
    tensor = transpose(piece.tensor, order);
  } else {
    std::vector<Tensor> parts;
    for (const Pattern& term : flat[sum].terms)
      parts.push_back(assemble(with_term(flat, sum, term), sizes, pieces));
    tensor = concat(parts, sum);
  }
  return reshape(tensor, shape_of(pattern, sizes));
}

std::string spelled(const Names& piece) {
  std::string text;
  for (const std::string& name : piece) text += (text.empty() ? "" : " ") + name;
  return text;
}

}  // namespace

Axes parse_axes(std::string_view text, const std::string& where) {
  Tokens tokens(text, where);
  Axes axes;
  axes.hf = parse_side(tokens);
  axes.maxtext = tokens.accept("->") ? parse_side(tokens) : axes.hf;
  tokens.expect("");

  std::vector<Names> left;
  std::vector<Names> right;
  for (const Pattern& pattern : axes.hf) list_pieces(pattern, left);
  for (const Pattern& pattern : axes.maxtext) list_pieces(pattern, right);
  require_at_most(std::ssize(left), kMaxRulePieces, "pieces in one rule", where);
  for (const std::vector<Pattern>* side : {&axes.hf, &axes.maxtext}) {
    for (const Pattern& pattern : *side)
      require_at_most(std::ssize(pattern), kMaxRuleAxes, "axes in one tensor", where);
  }
  if (left.size() != right.size()) {
    throw invalid("{}: the axes make {} on the left but {} on the right", where,
                  counted(std::ssize(left), "piece"), right.size());
  }
  for (std::size_t i = 0; i < left.size(); ++i) {
    require_at_most(std::ssize(left[i]), kMaxRuleAxes, "axes in one tensor", where);
    if (!std::ranges::is_permutation(left[i], right[i])) {
      throw invalid("{}: the axes `{}` cannot become `{}`: both sides need the same ones", where,
                    spelled(left[i]), spelled(right[i]));
    }
    for (const std::string& name : left[i]) {
      if (std::ranges::count(left[i], name) > 1) {
        throw invalid("{}: `{}` has the axis `{}` twice; give its size a second name under `let`", where,
                      spelled(left[i]), name);
      }
      if (!parse_index(name) && std::ranges::count(axes.names, name) == 0) axes.names.push_back(name);
    }
  }
  return axes;
}

bool has_sum(const Axis& axis) {
  return axis.terms.size() > 1 || (!axis.terms.empty() && std::ranges::any_of(axis.terms[0], has_sum));
}

std::set<std::string> names_in(const Axis& axis) {
  std::set<std::string> names;
  if (axis.terms.empty() && axis.name != "1") names.insert(axis.name);
  for (const Pattern& term : axis.terms) {
    for (const Axis& factor : term) names.merge(names_in(factor));
  }
  return names;
}

Shape shape_of(const Pattern& pattern, const AxisSizes& sizes) {
  if (size_of(Axis{.terms = {pattern}}, sizes) > static_cast<double>(kMaxValues))
    throw invalid("the sizes give a tensor of more than {} values", kMaxValues);
  Shape shape;
  for (const Axis& axis : pattern) shape.push_back(static_cast<std::int64_t>(size_of(axis, sizes)));
  return shape;
}

std::vector<Tensor> rearrange(std::span<const Tensor> tensors, std::span<const Pattern> from,
                              std::span<const Pattern> to, const AxisSizes& sizes) {
  std::vector<NamedPiece> pieces;
  for (std::size_t i = 0; i < from.size(); ++i) cut(tensors[i], from[i], sizes, pieces);
  std::span<const NamedPiece> rest = pieces;
  return mapped(to, [&](const Pattern& pattern) { return assemble(pattern, sizes, rest); });
}

}  // namespace tensorferry
