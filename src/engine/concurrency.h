// Finds how many requests a link is worth having in flight.
#pragma once
#include <atomic>
#include <chrono>

#include "core/box.h"

namespace tensorferry {

// No link needs more. At 100 MB/s a connection, this many fill 200 Gbit/s.
inline constexpr int kMostRequests = 256;

// This covers a thread's stack and the buffers of its connection, and those of one more that waits.
inline constexpr std::int64_t kConnectionBytes = kMiB;

// Holds what one job of a series has learned about its link, for the next. Jobs may share it at once.
struct LinkHistory {
  std::atomic<bool> has_fast_connections = false;  // one of them brings a long range in about a second
};

// The limit is twice the number of connections that would carry the link's present rate, if each were as fast
// as one has been. So it doubles while more connections do not slow each other, and settles once they do. It
// is not thread-safe.
class ConcurrencyLimit {
 public:
  using Clock = std::chrono::steady_clock;

  // It starts higher with many `threads`, since a machine with many processors has a link to match.
  ConcurrencyLimit(int threads, int most, Clock::time_point now = Clock::now());

  [[nodiscard]] int value() const { return limit_; }

  // Counts a transfer of `bytes` on one connection. `is_request` says that it began with a round trip.
  void count(std::int64_t bytes, bool is_request, Clock::time_point start, Clock::time_point end);

 private:
  int limit_;
  int most_;
  double best_rate_ = 0;  // of one connection, in bytes a second
  double best_at_ = 0;    // the connections that were busy when it was measured

  // These describe the measurement in progress.
  Clock::time_point since_;
  int transfers_ = 0;
  double bytes_ = 0;
  double seconds_ = 0;
};

}  // namespace tensorferry
