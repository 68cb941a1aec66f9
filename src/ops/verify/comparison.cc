#include "ops/verify/comparison.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/lists.h"
#include "core/text.h"
#include "forward/agreement.h"

namespace tensorferry {
namespace {

// These tolerances cover float32 and a different order of summation, with a wide margin.
constexpr double kExactLogits = 1e-3;  // relative to the logits' spread
constexpr double kExactKl = 1e-6;
constexpr double kExactState = 2e-4;
// A token this close was not moved by rounding to 16 bits.
constexpr double kUnmovedLogits = 5e-5;

// Real rounding may move a result this many times as far as one simulation of it did.
constexpr double kMargin = 4;
// Some models magnify the rounding of a few tokens greatly, which one simulation can miss. So a result that
// is a little past its limits gets up to this many.
constexpr int kMostSimulations = 6;
// With logits alone, the tolerance for rounding is capped at this fraction of their spread, or real faults
// would pass too.
constexpr double kMostForWeights = 0.4;
constexpr double kMostForActivations = 1;
// With a 16-bit reference, this many tokens run a second time within the first pass, with rounding simulated.
// That costs no second read of the weights, and is usually enough to explain the difference.
constexpr std::int64_t kSampledTokens = 8;
constexpr std::int64_t kLeastTokensToSample = 64;

// Returns the largest relative error of any row, skipping rows with router near-ties unless they are NaN.
double error_of(const Rows& ours, const Rows& theirs, const std::vector<bool>& near_ties = {}) {
  std::vector<double> errors;
  for (std::int64_t row = 0; row < ours.count; ++row) {
    const double error = relative_error(ours[row], theirs[row]);
    if (near_ties.empty() || !near_ties[row] || std::isnan(error)) errors.push_back(error);
  }
  return largest(errors);
}

class Proof {
 public:
  Proof(const Comparison& comparison, const VerifyOptions& options, VerifyReport& report)
      : comparison_(comparison),
        network_(*comparison.loaded.network),
        reference_(comparison.reference),
        options_(options),
        report_(report),
        pass_(comparison.pool, reference_.positions),
        exact_state_(std::max(kExactState, kMargin * rounding_error(reference_.state_dtype))) {}

  std::vector<std::string> run() {
    run_freely();
    const bool has_own_limits = options_.atol || options_.max_kl;
    report_.abs_limit = has_own_limits ? options_.atol : kExactLogits * seen_.spread;
    report_.kl_limit = has_own_limits ? options_.max_kl : std::max(kExactKl, std::pow(*report_.abs_limit, 2));
    report_.ok = rows_past_limits() == 0 && (has_own_limits || first_bad_block() == nullptr);
    if (report_.ok) {
      // No block was checked, so none has a limit.
      for (BlockError& block : report_.blocks) block.limit = has_own_limits ? HUGE_VAL : block.limit;
      return {};
    }
    if (!reference_.is_finite) report_.notes.emplace_back("the reference itself has NaN or Inf");
    if (!reference_.is_finite && comparison_.other == nullptr) return {};

    noise_ = possible_rounding(comparison_.loaded, comparison_.other, reference_.precision, exactness());
    const bool may_pass = !has_own_limits && !std::isnan(report_.max_abs);
    const bool logits_pass = may_pass && pass_with_rounding();
    if (reference_.has_states) judge_blocks();
    const bool blocks_pass = first_bad_block() == nullptr && head_is_sound_;
    // If every block has passed, only a different choice of experts can have moved the logits further.
    report_.ok = may_pass && blocks_pass && (logits_pass || (reference_.has_states && network_.routes()));
    if (may_pass) explain();
    return report_.ok ? std::vector<std::string>() : blame();
  }

 private:
  [[nodiscard]] Pass noisy_pass() const { return {comparison_.pool, reference_.positions, noise_, &pass_}; }

  [[nodiscard]] Logits logits_of(const Rows& x, Pass& pass) const {
    return [this, &pass, finished = network_.finish(x, pass)](std::int64_t first, std::int64_t last) {
      return network_.logits(finished, first, last, pass);
    };
  }

  [[nodiscard]] Agreement compare(const Logits& ours, const Logits& theirs) const {
    return compare_logits(ours, theirs, std::ssize(reference_.ids),
                          std::min(network_.vocabulary(), reference_.vocabulary), comparison_.pool);
  }

  [[nodiscard]] Agreement against_reference(const Rows& x) {
    return compare(logits_of(x, pass_),
                   [&](std::int64_t first, std::int64_t last) { return reference_.logits(first, last); });
  }

  void advance(std::size_t stage, std::span<const std::int64_t> ids, Rows& x, Pass& pass) {
    network_.advance(stage, ids, x, pass);
    if (!options_.resources.progress) return;
    options_.resources.progress(
        network_.bytes() * static_cast<std::int64_t>(stage) / std::ssize(network_.stages()),
        network_.bytes());
  }

  // A router needs a pass to follow, and hidden states need a pass for each block anyway.
  [[nodiscard]] bool samples_rounding() const {
    return reference_.precision != DType::kFloat32 && !reference_.has_states && !network_.routes() &&
           !options_.atol && !options_.max_kl && std::ssize(reference_.ids) >= kLeastTokensToSample;
  }

  // Returns a pass over the tokens at `positions`, and then the first of them again with the reference's
  // rounding.
  [[nodiscard]] Pass with_sample(std::vector<std::int64_t> positions) const {
    const Noise noise{.activations = rounding_error(reference_.precision),
                      .clean_rows = std::ssize(positions)};
    positions.insert(positions.end(), reference_.positions.begin(),
                     reference_.positions.begin() + kSampledTokens);
    return {comparison_.pool, std::move(positions), noise};
  }

  // Returns how far the sample's logits have moved. `x` is the last state of a pass from with_sample().
  [[nodiscard]] Agreement movement_of_sample(const Rows& x) const {
    Rows pairs = x.between(0, kSampledTokens);
    append(pairs.values, x.between(x.count - kSampledTokens, x.count).values);
    pairs.count *= 2;
    Pass pass = with_sample({reference_.positions.begin(), reference_.positions.begin() + kSampledTokens});
    const Logits logits = logits_of(pairs, pass);
    Rows both;
    return compare_logits(
        [&](std::int64_t first, std::int64_t last) {
          both = logits(first, last);
          return both.between(kSampledTokens, both.count);
        },
        [&](std::int64_t /*first*/, std::int64_t /*last*/) { return both.between(0, kSampledTokens); },
        kSampledTokens, network_.vocabulary(), comparison_.pool);
  }

  void run_freely() {
    const std::int64_t rows = std::ssize(reference_.ids);
    std::vector<std::int64_t> ids = reference_.ids;
    std::optional<Pass> sampling;
    if (samples_rounding()) {
      ids.insert(ids.end(), reference_.ids.begin(), reference_.ids.begin() + kSampledTokens);
      sampling.emplace(with_sample(reference_.positions));
    }
    Rows x;
    for (std::size_t number = 0; number < network_.stages().size(); ++number) {
      const Stage& stage = network_.stages()[number];
      advance(number, ids, x, sampling ? *sampling : pass_);
      last_state_ = x.between(0, rows);
      if (!first_infinite_ && !last_state_.is_finite()) first_infinite_ = number;
      if (const Rows* state = reference_.state_after(number)) {
        const bool is_whole_layer = stage.layer && comparison_.other == nullptr;
        report_.blocks.push_back({stage.layer, is_whole_layer ? "layer" : stage.name,
                                  error_of(last_state_, *state), exact_state_});
        block_stages_.push_back(number);
      }
    }
    if (sampling) sampled_ = movement_of_sample(x);
    seen_ = against_reference(last_state_);
    report_.max_abs = largest(seen_.max_abs);
    report_.max_kl = largest(seen_.kl);
    report_.top1 = seen_.top1;
    report_.top5 = seen_.top5;
    report_.max_abs_by_token = seen_.max_abs;
  }

  void allow_for(const Agreement& moved) {
    report_.abs_limit = std::max(*report_.abs_limit, kMargin * largest(moved.max_abs));
    report_.kl_limit = std::max(*report_.kl_limit, 2 * kMargin * kMargin * largest(moved.kl));
  }

  // Runs the model again with random errors of the rounding's size, and raises the limits by what they moved.
  bool pass_with_rounding() {
    if (noise_.is_none()) return explains_rows(pass_.near_ties);
    report_.rounding = describe(noise_);
    const double most = seen_.spread * (noise_.activations > 0 ? kMostForActivations : kMostForWeights);
    if (sampled_ && kMargin * largest(sampled_->max_abs) <= most) {
      allow_for(*sampled_);
      if (rows_past_limits() == 0) return true;
    }
    Pass noisy = noisy_pass();
    for (int simulation = 0; simulation < kMostSimulations; ++simulation) {
      noisy.near_ties.assign(noisy.near_ties.size(), false);
      Rows x;
      for (std::size_t stage = 0; stage < network_.stages().size(); ++stage)
        advance(stage, reference_.ids, x, noisy);
      const Agreement moved = compare(logits_of(x, noisy), logits_of(last_state_, pass_));
      allow_for(moved);
      if (!reference_.has_states && *report_.abs_limit > most) {
        report_.abs_limit = most;
        report_.notes.emplace_back(
            "this model magnifies rounding so much that logits alone may not tell it from a fault");
        return explains_rows(noisy.near_ties);
      }
      if (explains_rows(noisy.near_ties)) return true;
      // Magnified rounding shows in a few tokens, and most faults in all.
      if (report_.max_abs > kMargin * *report_.abs_limit ||
          4 * rows_past_limits() > std::ssize(seen_.max_abs))
        break;
    }
    return false;
  }

  // A row may exceed the limits if rounding could have routed it to other experts, or if it attends to such a
  // row and has a smaller error. At least half of the rows must be within the limits.
  [[nodiscard]] bool explains_rows(const std::vector<bool>& near_ties) const {
    double rerouted = 0;
    for (std::size_t row = 0; row < near_ties.size(); ++row) {
      if (reference_.positions[row] == 0) rerouted = 0;
      if (is_within(row)) continue;
      if (near_ties[row]) rerouted = std::max(rerouted, seen_.max_abs[row]);
      if (seen_.max_abs[row] > rerouted) return false;
    }
    return 2 * rows_past_limits() <= std::ssize(near_ties);
  }

  void judge_blocks() {
    Pass noisy = noisy_pass();
    for (int simulation = 0; simulation < kMostSimulations; ++simulation) {
      run_block_by_block(noisy);
      const BlockError* bad = first_bad_block();
      if (bad == nullptr || noise_.is_none() || !(bad->error < 2 * bad->limit)) return;
    }
  }

  // Each block gets the reference's input, so that its error is its own, and no earlier block's.
  void run_block_by_block(Pass& noisy) {
    std::vector<bool>& near_ties = (noise_.is_none() ? pass_ : noisy).near_ties;
    Rows x;
    Rows moved;
    auto block = report_.blocks.begin();
    for (std::size_t stage = 0; stage < network_.stages().size(); ++stage) {
      near_ties.assign(near_ties.size(), false);
      advance(stage, reference_.ids, x, pass_);
      if (!noise_.is_none()) network_.advance(stage, reference_.ids, moved, noisy);
      const Rows* state = reference_.state_after(stage);
      if (state == nullptr) continue;
      block->error = error_of(x, *state, near_ties);
      if (!noise_.is_none()) block->limit = std::max(block->limit, kMargin * error_of(moved, x));
      ++block;
      x = moved = *state;
    }
    if (first_bad_block() != nullptr) return;
    const double error = largest(against_reference(x).max_abs);
    head_is_sound_ = error <= std::max(kExactLogits, 4 * exact_state_) * seen_.spread ||
                     (!noise_.is_none() &&
                      error <= kMargin * largest(compare(logits_of(x, noisy), logits_of(x, pass_)).max_abs));
  }

  [[nodiscard]] Exact exactness() const {
    Exact exact = Exact::kNothing;
    for (std::size_t row = 0; row < seen_.max_abs.size(); ++row) {
      if (seen_.max_abs[row] <= kUnmovedLogits * seen_.spread)
        exact = std::max(exact, reference_.positions[row] == 0 ? Exact::kUnfolded : Exact::kAll);
    }
    return exact;
  }

  [[nodiscard]] bool is_within(std::size_t row) const {
    return seen_.max_abs[row] <= report_.abs_limit.value_or(HUGE_VAL) &&
           seen_.kl[row] <= report_.kl_limit.value_or(HUGE_VAL);
  }

  [[nodiscard]] std::int64_t rows_past_limits() const {
    std::int64_t past = 0;
    for (std::size_t row = 0; row < seen_.max_abs.size(); ++row) past += is_within(row) ? 0 : 1;
    return past;
  }

  [[nodiscard]] const BlockError* first_bad_block() const {
    const auto bad = std::ranges::find_if(
        report_.blocks, [](const BlockError& block) { return !(block.error <= block.limit); });
    return bad == report_.blocks.end() ? nullptr : &*bad;
  }

  void explain() {
    const auto is_folded = [&](const auto& weight) {
      return comparison_.loaded.folded.contains(weight.first);
    };
    const bool allowed_for_all = !std::ranges::all_of(noise_.weights, is_folded);
    if (report_.ok && rows_past_limits() > 0) {
      report_.notes.push_back(
          fmt::format("the logits of {} are past the limits, where a router nearly tied and rounding may "
                      "have chosen other experts",
                      counted(rows_past_limits(), "token")));
    }
    if (noise_.activations > 0) return;
    if (report_.ok && allowed_for_all) {
      report_.notes.push_back(
          fmt::format("the logits differ as rounded weights would make them. If the reference came from "
                      "these very weights, that is a fault, which --atol {:.1g} shows",
                      kExactLogits * seen_.spread));
    }
    if (!report_.ok && !allowed_for_all && report_.max_abs < kMostForWeights * seen_.spread / 2) {
      report_.notes.emplace_back(
          "nothing shows that these weights were rounded since the reference was made. If they were, a "
          "difference this small may be no fault: allow it with --atol");
    }
  }

  std::vector<std::string> blame() {
    if (const BlockError* bad = first_bad_block(); bad != nullptr || first_infinite_) {
      const Stage& stage =
          network_.stages()[bad != nullptr ? block_stages_[bad - report_.blocks.data()] : *first_infinite_];
      report_.first_bad_layer = stage.layer;
      report_.first_bad_block = bad != nullptr ? bad->block : stage.name;
      return stage.tensors;
    }
    if (!reference_.has_states) {
      report_.notes.emplace_back(
          "logits alone cannot tell which layer is wrong: make the reference with tensorferry.record_logits, "
          "or use --against");
    }
    if (head_is_sound_) return {};
    report_.first_bad_block = "head";
    return network_.head_tensors();
  }

  const Comparison& comparison_;
  Network& network_;
  Reference& reference_;
  const VerifyOptions& options_;
  VerifyReport& report_;
  Pass pass_;
  double exact_state_;
  Rows last_state_;
  Agreement seen_;
  std::optional<Agreement> sampled_;  // see kSampledTokens
  Noise noise_;
  bool head_is_sound_ = true;                  // as far as is known
  std::vector<std::size_t> block_stages_;      // the stage of each of the report's blocks
  std::optional<std::size_t> first_infinite_;  // the first stage that gave a NaN or an Inf
};

}  // namespace

std::vector<std::string> compare_with_reference(const Comparison& comparison, const VerifyOptions& options,
                                                VerifyReport& report) {
  return Proof(comparison, options, report).run();
}

}  // namespace tensorferry
