// Measures how well two sets of logits agree. It reads one slice of the vocabulary at a time, so it never
// holds all logits in memory.
#pragma once
#include <functional>

#include "core/parallel.h"
#include "forward/rows.h"

namespace tensorferry {

// Returns the logits of all rows for the tokens [first, last) of the vocabulary.
using Logits = std::function<Rows(std::int64_t first, std::int64_t last)>;

struct Agreement {
  // These two have one entry for each row, which is NaN if a logit of that row is NaN.
  std::vector<double> max_abs;
  std::vector<double> kl;  // the KL divergence from the reference
  double top1 = 0;
  double top5 = 0;
  double spread = 0;  // the mean standard deviation of the reference's rows
};

// The approximate peak memory of compare_logits().
inline constexpr std::int64_t kAgreementBytes = 4 << 20;

// For each slice, `ours` is called before `reference`.
[[nodiscard]] Agreement compare_logits(const Logits& ours, const Logits& reference, std::int64_t rows,
                                       std::int64_t vocabulary, ThreadPool& pool);

// Returns the maximum: NaN if any value is NaN, and 0 if there are none.
[[nodiscard]] double largest(std::span<const double> values);

// Returns the distance between two rows, divided by the norm of `reference`.
[[nodiscard]] double relative_error(std::span<const float> ours, std::span<const float> reference);

}  // namespace tensorferry
