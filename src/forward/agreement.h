// How well two sets of logits agree. They are seen a stretch of the vocabulary at a time, and never held
// whole.
#pragma once
#include <functional>

#include "core/thread_pool.h"
#include "forward/rows.h"

namespace tensorferry {

// The logits of all rows for the tokens [first, last) of the vocabulary.
using Logits = std::function<Rows(std::int64_t first, std::int64_t last)>;

struct Agreement {
  // By row. Each is NaN where a logit is.
  std::vector<double> max_abs;
  std::vector<double> kl;  // from the reference
  double top1 = 0;
  double top5 = 0;
  double spread = 0;  // the standard deviation of a row of the reference, on average
};

// About the most memory that comparing takes.
inline constexpr std::int64_t kAgreementBytes = 4 << 20;

[[nodiscard]] Agreement compare_logits(const Logits& ours, const Logits& reference, std::int64_t rows,
                                       std::int64_t vocabulary, ThreadPool& pool);

// NaN if any is, and 0 if there are none.
[[nodiscard]] double largest(std::span<const double> values);

// The distance between two rows, as a share of the length of the second.
[[nodiscard]] double relative_error(std::span<const float> ours, std::span<const float> reference);

}  // namespace tensorferry
