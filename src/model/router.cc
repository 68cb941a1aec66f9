#include "model/router.h"

#include <algorithm>
#include <numeric>

#include "model/activation.h"

namespace tensorferry {
namespace {

// Of the spread of a token's scores. Rounding a layer to bfloat16 moves a gap between two by less.
constexpr float kNearTie = 0.05F;

struct Ranking {
  std::vector<std::int64_t> order;  // the best first
  float gap;                        // between the last that is taken and the first that is not
};

Ranking rank(std::span<const float> scores, std::int64_t taken) {
  Ranking ranking{std::vector<std::int64_t>(scores.size()), HUGE_VALF};
  std::iota(ranking.order.begin(), ranking.order.end(), 0);
  std::ranges::stable_sort(ranking.order, std::greater<>(), [&](std::int64_t i) { return scores[i]; });
  if (taken < std::ssize(scores))
    ranking.gap = scores[ranking.order[taken - 1]] - scores[ranking.order[taken]];
  return ranking;
}

float spread_of(std::span<const float> values) {
  const auto count = static_cast<float>(values.size());
  const float mean = std::accumulate(values.begin(), values.end(), 0.0F) / count;
  float squares = 0;
  for (const float value : values) squares += (value - mean) * (value - mean);
  return std::sqrt(squares / count);
}

void softmax(std::span<float> values) {
  const float most = std::ranges::max(values);
  float sum = 0;
  for (float& value : values) sum += value = std::exp(value - most);
  scale(values, 1 / sum);
}

}  // namespace

Router::Router(Builder& builder, const std::string& module, std::int64_t width)
    : gate_(builder.matrix(module + "/gate", width, !builder.flag("bias_only_chooses"))),
      is_softmax_(builder.choice("routing", {"softmax", "sigmoid"}) == 0),
      renormalizes_(builder.flag("renormalize")),
      scale_(static_cast<float>(builder.number("routed_scale", 1))),
      chosen_(builder.count("experts_per_token")),
      groups_(builder.count("groups")),
      groups_kept_(builder.count("groups_kept", groups_)),
      group_best_(builder.count("group_best", 1)) {
  if (builder.flag("bias_only_chooses")) choice_bias_ = builder.small(module + "/gate/bias", experts());
  if (builder.has(module + "/per_expert_scale"))
    expert_scales_ = builder.small(module + "/per_expert_scale", experts());
  if (builder.flag("router_norm")) {
    norm_ = builder.weightless_norm(width);
    norm_.scale = builder.small(builder.text("router_norm"), width);
  }
  const bool groups_fit =
      groups_ == 0 || (experts() % groups_ == 0 && groups_kept_ > 0 && groups_kept_ <= groups_ &&
                       group_best_ > 0 && group_best_ <= experts() / groups_);
  builder.require_shapes(chosen_ > 0 && chosen_ <= experts() && groups_fit, module);
}

float Router::drop_groups(std::span<float> ranks) const {
  if (groups_ == 0) return HUGE_VALF;
  const std::int64_t size = experts() / groups_;
  std::vector<float> totals(groups_);
  for (std::int64_t group = 0; group < groups_; ++group) {
    const std::span<const float> members = ranks.subspan(group * size, size);
    const Ranking best = rank(members, group_best_);
    for (std::int64_t i = 0; i < group_best_; ++i) totals[group] += members[best.order[i]];
  }
  const Ranking groups = rank(totals, groups_kept_);
  for (const std::int64_t group : std::span(groups.order).subspan(groups_kept_))
    std::ranges::fill(ranks.subspan(group * size, size), -HUGE_VALF);
  return groups.gap;
}

std::map<std::int64_t, Assignment> Router::route(const Rows& raw, const Rows& normed, Pass& pass) const {
  Rows logits = pass.project(norm_.size > 0 ? pass.normed(raw, norm_) : normed, *gate_);
  if (norm_.size > 0) scale(logits.values, 1 / std::sqrt(static_cast<float>(raw.width)));
  std::map<std::int64_t, Assignment> assignments;
  for (std::int64_t row = 0; row < logits.count; ++row) {
    const std::span<float> scores = logits[row];
    // Both functions keep the order, and the logits show better how near a tie is.
    std::vector<float> ranks(scores.begin(), scores.end());
    if (is_softmax_) {
      softmax(scores);
    } else {
      std::ranges::transform(scores, scores.begin(), sigmoid);
    }
    if (choice_bias_ != nullptr)
      std::ranges::transform(scores, choice_bias_->values, ranks.begin(), std::plus<>());
    const float spread = spread_of(ranks);
    if (std::isnan(spread)) {
      // Any choice would hide the NaN, so it is passed on as the weight of one expert.
      assignments[0].rows.push_back(row);
      assignments[0].weights.push_back(spread);
      continue;
    }
    const float group_gap = drop_groups(ranks);
    const Ranking ranking = rank(ranks, chosen_);
    if (std::min(group_gap, ranking.gap) < kNearTie * spread) pass.near_ties[row] = true;

    const std::span<const std::int64_t> chosen = std::span(ranking.order).first(chosen_);
    float sum = 1e-20F;
    for (const std::int64_t expert : chosen) sum += scores[expert];
    for (const std::int64_t expert : chosen) {
      const float own_scale = expert_scales_ != nullptr ? expert_scales_->values[expert] : 1;
      assignments[expert].rows.push_back(row);
      assignments[expert].weights.push_back(scores[expert] / (renormalizes_ ? sum : 1) * scale_ * own_scale);
    }
  }
  return assignments;
}

}  // namespace tensorferry
