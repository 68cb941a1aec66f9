#include "forward/router.h"

#include <algorithm>
#include <numeric>

#include "forward/activation.h"

namespace tensorferry {
namespace {

// How far float32 may change the gap between two ranks, as a fraction of the spread of a token's ranks.
constexpr float kExactGap = 1e-4F;
// Rounding may close a gap of this many times the amount by which it usually moves one rank.
constexpr float kGapsMoved = 6;

struct Ranking {
  std::vector<std::int64_t> order;  // the best first
  float gap;                        // the margin between the last chosen and the first rejected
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

Routing Router::choose(std::span<float> scores, const Routing* lead) const {
  // Softmax and sigmoid preserve the order, and the logits show better how near a tie is.
  std::vector<float> ranks(scores.begin(), scores.end());
  if (is_softmax_) {
    softmax(scores);
  } else {
    std::ranges::transform(scores, scores.begin(), sigmoid);
  }
  if (choice_bias_ != nullptr)
    std::ranges::transform(scores, choice_bias_->values, ranks.begin(), std::plus<>());
  const float spread = std::max(spread_of(ranks), 1e-30F);
  if (std::isnan(spread)) {
    // Any choice would hide the NaN, so it is passed on as the weight of one expert.
    scores[0] = spread;
    return {{0}, {0}, spread};
  }
  Routing routing = lead != nullptr ? Routing{lead->experts, {}, lead->gap} : Routing();
  if (lead == nullptr) {
    std::vector<float> eligible = ranks;
    const float group_gap = drop_groups(eligible);
    const Ranking ranking = rank(eligible, chosen_);
    const float gap = std::min(group_gap, ranking.gap);
    routing = {
        {ranking.order.begin(), ranking.order.begin() + chosen_}, {}, gap < kExactGap * spread ? 0 : gap};
  }
  const float mean = std::accumulate(ranks.begin(), ranks.end(), 0.0F) / static_cast<float>(ranks.size());
  for (const std::int64_t expert : routing.experts) routing.ranks.push_back(ranks[expert] - mean);
  return routing;
}

void Router::mark_near_ties(Pass& pass) const {
  const std::vector<Routing>& routings = pass.routings[this];
  std::vector<float> moves{0};
  for (std::size_t row = 0; pass.leader != nullptr && row < routings.size(); ++row) {
    const std::vector<float>& before = pass.leader->routings.at(this)[row].ranks;
    for (std::size_t i = 0; i < std::min(before.size(), routings[row].ranks.size()); ++i)
      moves.push_back(routings[row].ranks[i] - before[i]);
  }
  // Rounding moves the ranks of all tokens about as far, however widely each token's are spread.
  const float margin = kGapsMoved * spread_of(moves);
  for (std::size_t row = 0; row < routings.size(); ++row) {
    if (routings[row].gap <= margin) pass.near_ties[row] = true;
  }
}

std::map<std::int64_t, Assignment> Router::route(const Rows& raw, const Rows& normed, Pass& pass) const {
  Rows scores = pass.project(norm_.size > 0 ? pass.normed(raw, norm_) : normed, *gate_);
  if (norm_.size > 0) scale(scores.values, 1 / std::sqrt(static_cast<float>(raw.width)));
  std::vector<Routing>& routings = pass.routings[this];
  routings.clear();
  std::map<std::int64_t, Assignment> assignments;
  for (std::int64_t row = 0; row < scores.count; ++row) {
    const Routing& routing = routings.emplace_back(
        choose(scores[row], pass.leader != nullptr ? &pass.leader->routings.at(this)[row] : nullptr));
    float sum = 1e-20F;
    for (const std::int64_t expert : routing.experts) sum += scores[row][expert];
    for (const std::int64_t expert : routing.experts) {
      const float own_scale = expert_scales_ != nullptr ? expert_scales_->values[expert] : 1;
      assignments[expert].rows.push_back(row);
      assignments[expert].weights.push_back(scores[row][expert] / (renormalizes_ ? sum : 1) * scale_ *
                                            own_scale);
    }
  }
  mark_near_ties(pass);
  return assignments;
}

}  // namespace tensorferry
