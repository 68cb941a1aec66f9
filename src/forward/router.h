// Chooses the experts of each token, and how much each of them counts.
#pragma once
#include "forward/builder.h"

namespace tensorferry {

// The tokens that one expert gets.
struct Assignment {
  std::vector<std::int64_t> rows;
  std::vector<float> weights;
};

class Router {
 public:
  Router(Builder& builder, const std::string& module, std::int64_t width);

  [[nodiscard]] std::int64_t experts() const { return gate_->outputs; }

  // By expert. `raw` is what `normed` was made of: a router with a norm of its own reads that.
  [[nodiscard]] std::map<std::int64_t, Assignment> route(const Rows& raw, const Rows& normed,
                                                         Pass& pass) const;

 private:
  // Turns a row's logits into its `scores`. With `lead`, it chooses as that did.
  [[nodiscard]] Routing choose(std::span<float> scores, const Routing* lead) const;
  void mark_near_ties(Pass& pass) const;
  // Returns how near the choice of groups was.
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
