#include "store/remote/retries.h"

#include <algorithm>
#include <random>

namespace tensorferry::remote {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

// With the pauses below, this many attempts take about a minute.
constexpr std::int64_t kAttempts = 14;
// This limit is for a service that has never answered, and for cleaning up after an error.
constexpr std::int64_t kFewAttempts = 4;
// A bucket takes minutes to scale up to a new rate of requests.
constexpr std::chrono::minutes kThrottlingPatience(10);
constexpr milliseconds kFirstPause(50);
constexpr milliseconds kLongestPause(10'000);
// The Hub counts requests over five minutes.
constexpr seconds kLongestAskedPause(300);

// The pauses are uneven, so that the requests which failed together do not come back together.
milliseconds backoff(std::int64_t failures) {
  const milliseconds most =
      std::min(kFirstPause * (1 << std::min<std::int64_t>(failures - 1, 16)), kLongestPause);
  return most / 2 + most * (std::random_device()() % 512) / 1024;
}

}  // namespace

seconds pause_asked_by(const Setback& setback) { return std::min(setback.retry_after, kLongestAskedPause); }

std::optional<milliseconds> Retries::pause_after(const Setback& setback,
                                                 std::chrono::steady_clock::duration elapsed,
                                                 bool is_patient) {
  ++failures_;
  if (!is_patient && failures_ >= kFewAttempts) return std::nullopt;
  if (most_attempts_) {
    if (failures_ >= *most_attempts_) return std::nullopt;
  } else if (setback.is_throttling) {
    ++excused_;
    if (elapsed >= kThrottlingPatience && failures_ >= kAttempts) return std::nullopt;
  } else if (failures_ - excused_ >= kAttempts) {
    return std::nullopt;
  }
  return backoff(failures_) + (is_patient ? pause_asked_by(setback) : seconds(0));
}

}  // namespace tensorferry::remote
