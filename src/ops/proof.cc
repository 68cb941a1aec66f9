#include "ops/proof.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "model/agreement.h"
#include "ops/rounding.h"

namespace tensorferry {
namespace {

// What float32 and another order of summing may do, with much to spare.
constexpr double kExactLogits = 1e-3;  // of the logits' spread
constexpr double kExactKl = 1e-6;
constexpr double kExactState = 2e-4;
// A token this close was not moved by rounding to 16 bits.
constexpr double kUnmovedLogits = 5e-5;

// Real rounding may move a result this many times as far as one imitation of it did.
constexpr double kMargin = 4;
// With logits alone, no allowance for rounding goes past this share of their spread, or faults would pass
// too.
constexpr double kMostForWeights = 0.4;
constexpr double kMostForActivations = 1;
// Where rounding can change the experts of a token, only this share of tokens must be within the limits.
constexpr double kRoutedShare = 0.75;

class Proof {
 public:
  Proof(const Contest& contest, const VerifyOptions& options, VerifyReport& report)
      : contest_(contest),
        network_(*contest.runnable.network),
        reference_(contest.reference),
        options_(options),
        report_(report),
        pass_(new_pass()) {}

  std::vector<std::string> run() {
    const Agreement seen = run_freely();
    report_.max_abs = quantile(seen.max_abs, 1);
    report_.max_kl = quantile(seen.kl, 1);
    report_.top1 = seen.top1;
    report_.top5 = seen.top5;
    report_.max_abs_by_token = seen.max_abs;

    const bool has_own_limits = options_.atol || options_.max_kl;
    report_.atol = has_own_limits ? options_.atol : kExactLogits * seen.spread;
    report_.kl_limit = has_own_limits ? options_.max_kl : std::max(kExactKl, std::pow(*report_.atol, 2));
    report_.ok = is_within(seen, 1) && (has_own_limits || first_bad_block() == nullptr);
    if (report_.ok) return {};

    const Noise noise =
        possible_rounding(contest_.runnable, contest_.other, reference_.precision, exactness(seen));
    if (reference_.has_states) run_block_by_block(noise);
    const BlockError* bad = first_bad_block();
    if (!has_own_limits && !std::isnan(report_.max_abs)) {
      if (!noise.is_none()) allow_for(noise, seen.spread);
      const bool may_reroute = network_.routes() && (!noise.is_none() || reference_.has_states);
      report_.ok = bad == nullptr && is_within(seen, may_reroute ? kRoutedShare : 1);
      if (report_.ok) explain_pass(seen, noise);
    }
    return report_.ok ? std::vector<std::string>() : blame(bad, seen);
  }

 private:
  [[nodiscard]] Pass new_pass(Noise noise = {}) const {
    return {contest_.team, reference_.positions, std::move(noise)};
  }

  [[nodiscard]] Logits logits_of(const Rows& finished, Pass& pass) const {
    return
        [&](std::int64_t first, std::int64_t last) { return network_.logits(finished, first, last, pass); };
  }

  [[nodiscard]] Agreement compare(const Logits& ours, const Logits& theirs) const {
    return compare_logits(ours, theirs, std::ssize(reference_.ids),
                          std::min(network_.vocabulary(), reference_.vocabulary), contest_.team);
  }

  // Of the worst row. Near ties are excused, but for a NaN.
  [[nodiscard]] static double error_of(const Rows& ours, const Rows& theirs,
                                       const std::vector<bool>& excused = {}) {
    std::vector<double> errors;
    for (std::int64_t row = 0; row < ours.count; ++row) {
      const double error = relative_error(ours[row], theirs[row]);
      if (excused.empty() || !excused[row] || std::isnan(error)) errors.push_back(error);
    }
    return quantile(errors, 1);
  }

  void advance(std::size_t stage, Rows& x, Pass& pass) {
    network_.advance(stage, reference_.ids, x, pass);
    if (!options_.resources.progress) return;
    options_.resources.progress(
        network_.bytes() * static_cast<std::int64_t>(stage) / std::ssize(network_.stages()),
        network_.bytes());
  }

  Agreement run_freely() {
    Rows x;
    for (std::size_t number = 0; number < network_.stages().size(); ++number) {
      const Stage& stage = network_.stages()[number];
      advance(number, x, pass_);
      if (!first_infinite_ &&
          !std::ranges::all_of(x.values, [](float value) { return std::isfinite(value); }))
        first_infinite_ = number;
      if (const Rows* state = reference_.state_after(number)) {
        const bool is_whole_layer = stage.layer && contest_.other == nullptr;
        report_.blocks.push_back(
            {stage.layer, is_whole_layer ? "layer" : stage.name, error_of(x, *state), kExactState});
        block_stages_.push_back(number);
      }
    }
    finished_ = network_.finish(x, pass_);
    return compare(logits_of(finished_, pass_),
                   [&](std::int64_t first, std::int64_t last) { return reference_.logits(first, last); });
  }

  // Each block gets the reference's input, so that its error is its own, and no earlier block's.
  void run_block_by_block(const Noise& noise) {
    Pass noisy_pass = new_pass(noise);
    Rows x;
    Rows noisy;
    auto block = report_.blocks.begin();
    for (std::size_t stage = 0; stage < network_.stages().size(); ++stage) {
      pass_.near_ties.assign(pass_.near_ties.size(), false);
      advance(stage, x, pass_);
      if (!noise.is_none()) network_.advance(stage, reference_.ids, noisy, noisy_pass);
      const Rows* state = reference_.state_after(stage);
      if (state == nullptr) continue;
      block->error = error_of(x, *state, pass_.near_ties);
      if (!noise.is_none())
        block->limit = std::max(kExactState, kMargin * error_of(noisy, x, pass_.near_ties));
      ++block;
      x = noisy = *state;
    }
  }

  // Runs the model again with random errors of the rounding's size, to see how far they move the logits.
  void allow_for(const Noise& noise, double spread) {
    Pass noisy_pass = new_pass(noise);
    Rows x;
    for (std::size_t stage = 0; stage < network_.stages().size(); ++stage) advance(stage, x, noisy_pass);
    x = network_.finish(x, noisy_pass);
    const Agreement moved = compare(logits_of(x, noisy_pass), logits_of(finished_, pass_));
    const double share = network_.routes() ? kRoutedShare : 1;
    report_.atol = std::max(*report_.atol, kMargin * quantile(moved.max_abs, share));
    report_.kl_limit = std::max(*report_.kl_limit, 2 * kMargin * kMargin * quantile(moved.kl, share));
    report_.rounding = describe(noise);
    const double most = spread * (noise.activations > 0 ? kMostForActivations : kMostForWeights);
    if (reference_.has_states || *report_.atol <= most) return;
    report_.atol = most;
    report_.notes.emplace_back(
        "this model magnifies rounding so much that logits alone may not tell it from a fault");
  }

  [[nodiscard]] Exact exactness(const Agreement& seen) const {
    Exact exact =
        reference_.has_states && report_.blocks.front().error == 0 ? Exact::kUnfolded : Exact::kNothing;
    for (std::size_t row = 0; row < seen.max_abs.size(); ++row) {
      if (seen.max_abs[row] <= kUnmovedLogits * seen.spread)
        exact = std::max(exact, reference_.positions[row] == 0 ? Exact::kUnfolded : Exact::kAll);
    }
    return exact;
  }

  [[nodiscard]] bool is_within(const Agreement& seen, double share) const {
    return quantile(seen.max_abs, share) <= report_.atol.value_or(HUGE_VAL) &&
           quantile(seen.kl, share) <= report_.kl_limit.value_or(HUGE_VAL);
  }

  [[nodiscard]] const BlockError* first_bad_block() const {
    const auto bad = std::ranges::find_if(
        report_.blocks, [](const BlockError& block) { return !(block.error <= block.limit); });
    return bad == report_.blocks.end() ? nullptr : &*bad;
  }

  void explain_pass(const Agreement& seen, const Noise& noise) {
    if (!is_within(seen, 1)) {
      report_.notes.emplace_back(
          "some tokens are past the limits, as when rounding changes which experts they get; three in four "
          "must be within them");
    }
    if (noise.weights.empty() || noise.activations > 0) return;
    report_.notes.push_back(
        fmt::format("the logits differ by more than float32 explains, and no more than {} would. If the "
                    "reference came from these very "
                    "weights, that is a fault, which --atol {:.1g} shows",
                    report_.rounding, kExactLogits * seen.spread));
  }

  std::vector<std::string> blame(const BlockError* bad, const Agreement& seen) {
    const std::vector<Stage>& stages = network_.stages();
    if (bad != nullptr || first_infinite_) {
      const Stage& stage =
          stages[bad != nullptr ? block_stages_[bad - report_.blocks.data()] : *first_infinite_];
      report_.first_bad_layer = stage.layer;
      report_.first_bad_block = bad != nullptr ? bad->block : stage.name;
      return stage.tensors;
    }
    if (!reference_.has_states) {
      report_.notes.emplace_back(
          "logits alone cannot tell which layer is wrong: make the reference with tensorferry.record_logits, "
          "or use --against");
      return {};
    }
    // With limits of the caller's own, rounding in sound layers may be what exceeds them.
    if ((options_.atol || options_.max_kl) && !std::isnan(quantile(seen.max_abs, 1)) && !layers_are_exact())
      return {};
    report_.first_bad_block = "head";
    return network_.head_tensors();
  }

  [[nodiscard]] bool layers_are_exact() const {
    return std::ranges::all_of(report_.blocks,
                               [](const BlockError& block) { return block.error <= kExactState; });
  }

  const Contest& contest_;
  Network& network_;
  Reference& reference_;
  const VerifyOptions& options_;
  VerifyReport& report_;
  Pass pass_;
  Rows finished_;
  std::vector<std::size_t> block_stages_;      // of each of the report's blocks
  std::optional<std::size_t> first_infinite_;  // the first stage that gave a NaN or an Inf
};

}  // namespace

std::vector<std::string> prove(const Contest& contest, const VerifyOptions& options, VerifyReport& report) {
  return Proof(contest, options, report).run();
}

}  // namespace tensorferry
