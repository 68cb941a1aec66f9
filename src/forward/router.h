// Chooses the experts for each token, and their weights.
#pragma once
#include "forward/builder.h"

namespace tensorferry {

// The tokens that are routed to one expert.
struct Assignment {
  std::vector<std::int64_t> rows;
  std::vector<float> weights;
};

class Router {
 public:
  Router(Builder& builder, const std::string& module, std::int64_t width);

  [[nodiscard]] std::int64_t experts() const { return gate_->outputs; }

  // Returns each expert's tokens. `raw` is `normed` before its norm, for a router that has a norm of its own.
  [[nodiscard]] std::map<std::int64_t, Assignment> route(const Rows& raw, const Rows& normed,
                                                         Pass& pass) const;

 private:
  // Turns a row's logits into `scores` in place. If `lead` is not null, this chooses the same experts.
  [[nodiscard]] Routing choose(std::span<float> scores, const Routing* lead) const;
  void mark_near_ties(Pass& pass) const;
  // Returns the margin by which the groups were chosen.
  float drop_groups(std::span<float> ranks) const;

  const Matrix* gate_;
  const SmallWeight* choice_bias_ = nullptr;
  const SmallWeight* expert_scales_ = nullptr;
  Norm norm_;
  bool is_softmax_;
  bool renormalizes_;
  float scale_;
  std::int64_t chosen_;
  std::int64_t groups_;
  std::int64_t groups_kept_;
  std::int64_t group_best_;
};

}  // namespace tensorferry
