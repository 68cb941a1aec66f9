// The second block of a layer: a gated MLP that every token goes through, routed experts, or both.
#include <algorithm>

#include "forward/activation.h"
#include "forward/blocks.h"
#include "forward/router.h"
#include "view/views.h"

namespace tensorferry {
namespace {

constexpr std::array kParts{"/wi_0", "/wi_1", "/wo"};

// The gate, up and down matrices.
using Mlp = std::array<Matrix*, 3>;

class Gating {
 public:
  explicit Gating(Builder& builder)
      : activation_(activation_of(builder)),
        limit_(static_cast<float>(builder.number("swiglu_limit", HUGE_VAL))),
        alpha_(static_cast<float>(builder.number("swiglu_alpha"))) {}

  [[nodiscard]] Rows apply(const Rows& x, const Mlp& mlp, Pass& pass) const {
    Rows inner = pass.project(x, *mlp[0]);
    const Rows up = pass.project(x, *mlp[1]);
    pass.for_each(x.count, [&](std::int64_t row) {
      std::ranges::transform(inner[row], up[row], inner[row].begin(),
                             [this](float a, float b) { return gated(a, b); });
    });
    pass.add_noise(inner.values);
    return pass.project(inner, *mlp[2]);
  }

 private:
  [[nodiscard]] float gated(float gate, float up) const {
    if (alpha_ == 0) return activation_(gate) * up;
    gate = std::min(gate, limit_);
    return gate * sigmoid(alpha_ * gate) * (std::clamp(up, -limit_, limit_) + 1);
  }

  Activation activation_;
  float limit_;
  float alpha_;
};

class Experts {
 public:
  Experts(Builder& builder, const std::string& module, std::int64_t width)
      : weights_(builder.weights),
        router_(builder, module, width),
        weighs_input_(builder.flag("weights_on_input")) {
    for (std::size_t part = 0; part < kParts.size(); ++part) {
      names_.at(part) = builder.full_path(module + kParts.at(part));
      stacks_.at(part) = builder.take(module + kParts.at(part));
      biases_.at(part) = builder.take_any(module + kParts.at(part) + "_bias");
    }
    // One tensor may hold both the gate and the up matrices, as [experts, inputs, 2, outputs].
    if (names_[0] == names_[1]) {
      builder.require_shapes(stacks_[0].rank() == 4 && stacks_[0].shape()[2] == 2, module);
      for (const int part : {0, 1}) stacks_.at(part) = take(stacks_.at(part), 2, part);
    }
    const Shape in{router_.experts(), width, stacks_[0].shape().back()};
    builder.require_shapes(stacks_[0].shape() == in && stacks_[1].shape() == in &&
                               stacks_[2].shape() == Shape{in[0], in[2], in[1]},
                           module);
    for (const Matrix* matrix : mlp_of(0))
      weights_.add_routed(router_.experts() * matrix->panels.tensor.bytes());
  }

  [[nodiscard]] Rows apply(const Rows& raw, const Rows& x, const Gating& gating, Pass& pass) {
    const std::map<std::int64_t, Assignment> assignments = router_.route(raw, x, pass);
    std::vector<Matrix*> needed;
    for (const auto& entry : assignments) std::ranges::copy(mlp_of(entry.first), std::back_inserter(needed));
    weights_.choose(needed);
    Rows sum{x.count, x.width};
    for (const auto& [expert, tokens] : assignments) {
      Rows own{std::ssize(tokens.rows), x.width};
      for (std::int64_t i = 0; i < own.count; ++i) {
        std::ranges::copy(x[tokens.rows[i]], own[i].begin());
        if (weighs_input_) scale(own[i], tokens.weights[i]);
      }
      own = gating.apply(own, mlp_of(expert), pass);
      for (std::int64_t i = 0; i < own.count; ++i) {
        if (!weighs_input_) scale(own[i], tokens.weights[i]);
        const std::span<float> total = sum[tokens.rows[i]];
        std::ranges::transform(total, own[i], total.begin(), std::plus<>());
      }
    }
    return sum;
  }

 private:
  // A large model has tens of thousands of experts, so their matrices are made only when they are chosen.
  Mlp mlp_of(std::int64_t expert) {
    std::vector<Matrix>& made = matrices_[expert];
    for (std::size_t part = made.size(); part < kParts.size(); ++part) {
      const Tensor& bias = biases_.at(part);
      made.emplace_back(names_.at(part), take(stacks_.at(part), 0, expert),
                        bias ? take(bias, 0, expert) : bias);
    }
    return {made.data(), &made[1], &made[2]};
  }

  Weights& weights_;
  std::array<std::string, 3> names_;
  Router router_;
  bool weighs_input_;
  std::array<Tensor, 3> stacks_;
  std::array<Tensor, 3> biases_;
  std::map<std::int64_t, std::vector<Matrix>> matrices_;
};

class FeedForward final : public Block {
 public:
  FeedForward(Builder& builder, std::int64_t width)
      : gating_(builder), norm_(builder.norm(builder.text("mlp_norm"), width)) {
    if (const std::string module = builder.text("mlp"); !module.empty()) {
      Matrix* gate = builder.matrix(module + kParts[0], width);
      shared_ = {gate, builder.matrix(module + kParts[1], width),
                 builder.matrix(module + kParts[2], gate->outputs)};
      if (builder.flag("mlp_gate")) shared_gate_ = builder.matrix(builder.text("mlp_gate"), width);
      shared_post_norm_ = builder.norm(builder.text("shared_post_norm"), width);
      builder.require_shapes(shared_[1]->outputs == gate->outputs && shared_[2]->outputs == width &&
                                 (shared_gate_ == nullptr || shared_gate_->outputs == 1),
                             module);
    }
    if (const std::string module = builder.text("experts"); !module.empty()) {
      experts_.emplace(builder, module, width);
      experts_norm_ = builder.norm(builder.text("experts_norm"), width);
      experts_post_norm_ = builder.norm(builder.text("experts_post_norm"), width);
    }
  }

  Rows apply(const Rows& raw, Pass& pass) override {
    const Rows x = pass.normed(raw, norm_);
    Rows out = shared_[0] != nullptr ? gating_.apply(x, shared_, pass) : Rows{x.count, x.width};
    if (shared_gate_ != nullptr) {
      const Rows gates = pass.project(x, *shared_gate_);
      for (std::int64_t row = 0; row < x.count; ++row) scale(out[row], sigmoid(gates.values[row]));
    }
    out = pass.normed(std::move(out), shared_post_norm_);
    if (experts_) {
      out += pass.normed(
          experts_->apply(raw, experts_norm_.size > 0 ? pass.normed(raw, experts_norm_) : x, gating_, pass),
          experts_post_norm_);
    }
    return out;
  }

 private:
  Gating gating_;
  Norm norm_, shared_post_norm_, experts_norm_, experts_post_norm_;
  Mlp shared_{};
  const Matrix* shared_gate_ = nullptr;
  std::optional<Experts> experts_;
};

}  // namespace

Activation activation_of(Builder& builder) {
  return std::array{silu, gelu_tanh, gelu, relu}.at(
      builder.choice("activation", {"silu", "gelu_tanh", "gelu", "relu"}));
}

std::unique_ptr<Block> make_feed_forward(Builder& builder, std::int64_t width) {
  return std::make_unique<FeedForward>(builder, width);
}

}  // namespace tensorferry
