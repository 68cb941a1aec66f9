#include "engine/concurrency.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/source.h"

namespace tensorferry {
namespace {

constexpr int kFirstRequests = 16;
constexpr int kLeastRequests = 8;
constexpr std::chrono::milliseconds kShortestMeasurement(200);
// A connection that is slower than this is taken to be held back by the others.
constexpr double kLeastConnectionRate = 1e6;

}  // namespace

ConcurrencyLimit::ConcurrencyLimit(int threads, int most, Clock::time_point now)
    : limit_(std::min(std::max(threads, kFirstRequests), most)), most_(most), since_(now) {}

void ConcurrencyLimit::count(std::int64_t bytes, bool is_request, Clock::time_point start,
                             Clock::time_point end) {
  using Seconds = std::chrono::duration<double>;
  bytes_ += static_cast<double>(bytes + (is_request ? kRemoteRunBytes : 0));
  seconds_ += Seconds(end - start).count();
  if (++transfers_ < limit_ || end - since_ < kShortestMeasurement) return;
  const double busy = seconds_ / Seconds(end - std::exchange(since_, end)).count();
  const double rate = bytes_ / seconds_;
  transfers_ = 0;
  bytes_ = seconds_ = 0;
  // A job that leaves connections unused says nothing about the link.
  if (2 * busy < limit_) return;
  // With no more connections than at the best rate, a lower one means that the service has become slower.
  if (rate > best_rate_ || busy <= std::max<double>(1.25 * best_at_, kLeastRequests)) {
    best_at_ = rate > best_rate_ ? busy : std::min(best_at_, busy);
    best_rate_ = rate;
  }
  const double wanted =
      2 * std::min<double>(busy, limit_) * rate / std::max(best_rate_, kLeastConnectionRate);
  limit_ = std::min(std::max(static_cast<int>(std::lround(wanted)), kLeastRequests), most_);
}

}  // namespace tensorferry
