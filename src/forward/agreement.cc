#include "forward/agreement.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/box.h"
#include "kernel/product.h"

namespace tensorferry {
namespace {

constexpr std::size_t kTop = 5;

// The running state of one row on one side: its top tokens, and the sum of exp(logit - the largest logit).
struct Side {
  std::array<std::pair<float, std::int64_t>, kTop> best;
  double mass = 0;

  Side() { best.fill({-HUGE_VALF, -1}); }

  // Returns the factor by which a new largest logit rescales the earlier sums.
  double note_best(std::span<const float> logits, std::int64_t first) {
    const float before = most();
    for (std::int64_t i = 0; i < std::ssize(logits); ++i) {
      if (!(logits[i] > best.back().first)) continue;
      best.back() = {logits[i], first + i};
      std::ranges::stable_sort(best, std::greater<>(), [](const auto& entry) { return entry.first; });
    }
    const double shrink = std::exp(double{before} - most());
    mass *= shrink;
    return shrink;
  }

  [[nodiscard]] float most() const { return best.front().first; }
  [[nodiscard]] double log_total() const { return most() + std::log(mass); }
};

struct Tally {
  Side ours;
  Side reference;
  double gain = 0;  // the sum of the reference's masses times (its logit - ours)
  double sum = 0;
  double squares = 0;
  float max_abs = 0;

  void add(std::span<const float> our_logits, std::span<const float> logits, std::int64_t first) {
    ours.note_best(our_logits, first);
    gain *= reference.note_best(logits, first);
    for (std::size_t i = 0; i < logits.size(); ++i) {
      const double mass = std::exp(logits[i] - reference.most());
      const float gap = logits[i] - our_logits[i];
      ours.mass += std::exp(our_logits[i] - ours.most());
      reference.mass += mass;
      gain += mass * gap;
      sum += logits[i];
      squares += double{logits[i]} * logits[i];
      max_abs = std::max(max_abs, std::abs(gap));
    }
  }
};

}  // namespace

Agreement compare_logits(const Logits& ours, const Logits& reference, std::int64_t rows,
                         std::int64_t vocabulary, ThreadPool& pool) {
  std::vector<Tally> tallies(rows);
  const std::int64_t stretch =
      round_up(kAgreementBytes / 2 / size_of(DType::kFloat32) / rows + 1, kPanelWidth);
  for (std::int64_t first = 0; first < vocabulary; first += stretch) {
    const std::int64_t last = std::min(first + stretch, vocabulary);
    const Rows a = ours(first, last);
    const Rows b = reference(first, last);
    pool.for_each(rows, [&](std::int64_t row) { tallies[row].add(a[row], b[row], first); });
  }
  Agreement agreement;
  const auto size = static_cast<double>(vocabulary);
  for (const Tally& tally : tallies) {
    const double kl =
        tally.gain / tally.reference.mass - tally.reference.log_total() + tally.ours.log_total();
    agreement.kl.push_back(std::isfinite(kl) ? std::max(kl, 0.0) : NAN);
    agreement.max_abs.push_back(std::isfinite(kl) ? tally.max_abs : NAN);
    agreement.top1 += tally.ours.best[0].second == tally.reference.best[0].second ? 1 : 0;
    for (const auto& entry : tally.reference.best)
      agreement.top5 += static_cast<double>(
          std::ranges::count(tally.ours.best, entry.second, [](const auto& e) { return e.second; }) > 0);
    agreement.spread += std::sqrt(std::max(tally.squares / size - std::pow(tally.sum / size, 2), 0.0));
  }
  agreement.top1 /= static_cast<double>(rows);
  agreement.top5 /= static_cast<double>(rows * kTop);
  agreement.spread /= static_cast<double>(rows);
  return agreement;
}

double largest(std::span<const double> values) {
  double most = 0;
  for (const double value : values) most = std::isnan(value) ? value : std::max(most, value);
  return most;
}

double relative_error(std::span<const float> ours, std::span<const float> reference) {
  double gap = 0;
  double length = 0;
  for (std::size_t i = 0; i < ours.size(); ++i) {
    gap += std::pow(double{ours[i]} - reference[i], 2);
    length += std::pow(double{reference[i]}, 2);
  }
  return gap == 0 ? 0 : std::sqrt(gap / length);
}

}  // namespace tensorferry
