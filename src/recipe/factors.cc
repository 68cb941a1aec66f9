#include "recipe/factors.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/text.h"
#include "view/views.h"

namespace tensorferry {
namespace {

constexpr const char* kRank = "#rank";

// A tensor of a rule as a matrix, or as a stack of them. Each pattern is that of a factor.
struct Matrix {
  Pattern shared;  // along the axis that all tensors of the rule have
  Pattern spread;  // along the other
  bool shared_is_rows = false;
};

class Matrices {
 public:
  explicit Matrices(const Mapping& mapping) : mapping_(mapping), sizes_(mapping.sizes) {
    set_rank(1);
    const Pattern& first = mapping.rule->axes.hf.front();
    is_stack_ = first.size() == 3;
    if (first.size() != 2 && !is_stack_) throw unfit();
    shared_ = names_in(has_sum(first.back()) ? first.end()[-2] : first.back());
  }

  [[nodiscard]] std::vector<Matrix> side(Naming naming) const {
    const Axes& axes = mapping_.rule->axes;
    return mapped(naming == Naming::kMaxText ? axes.maxtext : axes.hf,
                  [&](const Pattern& pattern) { return split(pattern); });
  }

  [[nodiscard]] bool is_stack() const { return is_stack_; }
  void set_rank(std::int64_t rank) { sizes_[kRank] = rank; }

  [[nodiscard]] Shape factor_shape(const Pattern& pattern) const {
    const Shape all = shape_of(pattern, sizes_);
    Shape shape{volume(Shape(all.begin() + (is_stack_ ? 1 : 0), all.end() - 1)), all.back()};
    if (is_stack_) shape.insert(shape.begin(), all.front());
    return shape;
  }

  [[nodiscard]] std::vector<Tensor> carry(std::span<const Tensor> factors, std::span<const Pattern> from,
                                          std::span<const Pattern> to) const {
    std::vector<Tensor> result = rearrange(factors, from, to, sizes_);
    for (std::size_t i = 0; i < result.size(); ++i) result[i] = reshape(result[i], factor_shape(to[i]));
    return result;
  }

 private:
  [[nodiscard]] Error unfit() const {
    return invalid("{} has LoRA factors, but its rule ({}) does not take it as a matrix",
                   printable(mapping_.hf_name(0, 0)), mapping_.rule->where);
  }

  [[nodiscard]] Matrix split(const Pattern& pattern) const {
    const Axis& stacked = mapping_.rule->axes.hf.front().front();
    if (is_stack_ && names_in(pattern.front()) != names_in(stacked)) throw unfit();
    Matrix matrix;
    if (is_stack_) matrix.shared = matrix.spread = {pattern.front()};
    std::set<std::string> found;
    std::vector<bool> is_shared;
    for (const Axis& axis : std::span(pattern).subspan(is_stack_ ? 1 : 0)) {
      const std::set<std::string> names = names_in(axis);
      is_shared.push_back(!names.empty() && std::ranges::includes(shared_, names) && !has_sum(axis));
      if (is_shared.back()) found.insert(names.begin(), names.end());
      (is_shared.back() ? matrix.shared : matrix.spread).push_back(axis);
    }
    is_shared.erase(std::unique(is_shared.begin(), is_shared.end()), is_shared.end());
    if (found != shared_ || is_shared.size() != 2) throw unfit();
    matrix.shared_is_rows = is_shared.front();
    for (Pattern* factor : {&matrix.shared, &matrix.spread}) factor->push_back({.name = kRank});
    return matrix;
  }

  const Mapping& mapping_;
  AxisSizes sizes_;
  std::set<std::string> shared_;
  bool is_stack_ = false;
};

// Tensors that are joined need one dtype.
void unify(std::vector<Tensor>& tensors) {
  if (std::ranges::adjacent_find(tensors, std::not_equal_to<>(), &Tensor::dtype) == tensors.end()) return;
  for (Tensor& tensor : tensors) tensor = cast(tensor, DType::kFloat32);
}

Factors extract(FactorMap& factors, const std::string& name) {
  auto node = factors.extract(name);
  return node ? std::move(node.mapped()) : Factors();
}

// Stacks the members' factors. A member that has none gets zeros.
Factors extract_stack(FactorMap& factors, const Mapping& mapping, std::size_t part) {
  std::vector<Factors> members;
  Factors widest;
  for (std::int64_t i = 0; i < mapping.stacked; ++i) {
    const Factors& member = members.emplace_back(extract(factors, mapping.hf_name(part, i)));
    if (member.rows && (!widest.rows || member.rank() > widest.rank())) widest = member;
  }
  if (!widest.rows) return {};
  const auto blank = [](const Tensor& like) { return zeros(like.dtype(), like.shape()); };
  std::vector<Tensor> rows;
  std::vector<Tensor> columns;
  for (const Factors& member : members) {
    const Factors scaled =
        member.rows ? with_scale(member, widest.scale) : Factors{blank(widest.rows), blank(widest.columns)};
    rows.push_back(with_rank(scaled.rows, widest.rank()));
    columns.push_back(with_rank(scaled.columns, widest.rank()));
  }
  unify(rows);
  unify(columns);
  return {stack(rows, 0), stack(columns, 0), widest.scale};
}

// Each of `parts` has its shared factor as the rows. Returns one for each of `to`, in the same form.
std::vector<Factors> carry(const std::vector<Factors>& parts, const std::vector<Matrix>& from,
                           const std::vector<Matrix>& to, Matrices& matrices) {
  const Factors& first = *std::ranges::find_if(parts, [](const Factors& part) { return bool(part.rows); });
  std::int64_t rank = 0;
  for (const Factors& part : parts) rank += part.rows ? part.rank() : 0;
  std::vector<Tensor> shared;
  std::vector<Tensor> spread;
  for (std::int64_t i = 0, before = 0; i < std::ssize(parts); ++i) {
    if (!parts[i].rows) {
      matrices.set_rank(rank);
      spread.push_back(zeros(first.columns.dtype(), matrices.factor_shape(from[i].spread)));
      continue;
    }
    matrices.set_rank(parts[i].rank());
    shared.push_back(matrices.carry({&parts[i].rows, 1}, {&from[i].shared, 1}, {&to[0].shared, 1})[0]);
    spread.push_back(with_rank(with_scale(parts[i], first.scale).columns, rank, before));
    before += parts[i].rank();
  }
  unify(shared);
  unify(spread);
  matrices.set_rank(rank);
  const auto spreads = [](const std::vector<Matrix>& side) {
    std::vector<Pattern> patterns(side.size());
    std::ranges::transform(side, patterns.begin(), &Matrix::spread);
    return patterns;
  };
  spread = matrices.carry(spread, spreads(from), spreads(to));
  const Tensor joined = concat(shared, shared[0].rank() - 1);
  std::vector<Factors> result;
  result.reserve(to.size());
  for (std::size_t i = 0; i < to.size(); ++i)
    result.push_back(
        {matrices.carry({&joined, 1}, {&to[0].shared, 1}, {&to[i].shared, 1})[0], spread[i], first.scale});
  return result;
}

}  // namespace

void map_factors(const Mapping& mapping, Naming naming, FactorMap& from, FactorMap& to) {
  const bool imports = naming == Naming::kHuggingFace;
  std::vector<Factors> parts(imports ? mapping.hf.size() : mapping.maxtext.size());
  for (std::size_t i = 0; i < parts.size(); ++i) {
    parts[i] = imports && mapping.stacked > 0
                   ? extract_stack(from, mapping, i)
                   : extract(from, imports ? mapping.hf_name(i, 0) : mapping.maxtext[i]);
  }
  if (std::ranges::none_of(parts, [](const Factors& part) { return bool(part.rows); })) return;

  Matrices matrices(mapping);
  const std::vector<Matrix> sources = matrices.side(naming);
  const std::vector<Matrix> targets = matrices.side(imports ? Naming::kMaxText : Naming::kHuggingFace);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (!sources[i].shared_is_rows) parts[i] = parts[i].transposed();
  }
  const std::vector<Factors> carried = carry(parts, sources, targets, matrices);
  for (std::size_t i = 0; i < carried.size(); ++i) {
    Factors factors = targets[i].shared_is_rows ? carried[i] : carried[i].transposed();
    factors.scale = imports ? factors.scale * mapping.scale : factors.scale / mapping.scale;
    if (imports) {
      if (mapping.padded > 0) factors.rows = resized(factors.rows, 0, mapping.padded);
      to[mapping.maxtext[i]] = factors;
    } else if (mapping.stacked == 0) {
      to[mapping.hf_name(i, 0)] = factors;
    }
    for (std::int64_t member = 0; !imports && member < mapping.stacked; ++member)
      to[mapping.hf_name(i, member)] = {take(factors.rows, 0, member), take(factors.columns, 0, member),
                                        factors.scale};
  }
}

KernelForm kernel_form(const Mapping& mapping) {
  const Matrices matrices(mapping);
  const Pattern input = matrices.side(Naming::kMaxText).front().shared;
  return {!matrices.side(Naming::kHuggingFace).front().shared_is_rows, matrices.factor_shape(input).end()[-2],
          shape_of({input.end()[-2]}, mapping.sizes)[0]};
}

Factors with_scale(const Factors& factors, double scale) {
  const auto ratio = static_cast<float>(factors.scale / scale);
  const auto inverse = static_cast<float>(scale / factors.scale);
  if (ratio == 1) return {factors.rows, factors.columns, scale};
  // Each direction inverts the other as closely as float32 can.
  return {factors.rows,
          std::abs(ratio) < 1 ? multiply(factors.columns, ratio) : divide(factors.columns, inverse), scale};
}

Tensor with_rank(const Tensor& factor, std::int64_t rank, std::int64_t before) {
  return resized(factor, factor.rank() - 1, rank, before);
}

}  // namespace tensorferry
