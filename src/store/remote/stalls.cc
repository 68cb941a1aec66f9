#include "store/remote/stalls.h"

#include <algorithm>
#include <vector>

namespace tensorferry::remote {
namespace {

using std::chrono::seconds;

constexpr std::size_t kSilencesKept = 32;
constexpr int kTimesTheUsual = 4;
// These are indexed by Kind. A write costs more to repeat than a read.
constexpr std::array kLeastThresholds{seconds(2), seconds(5), seconds(5)};
constexpr std::array kFirstThresholds{seconds(3), seconds(5), seconds(10)};
constexpr seconds kMostThreshold(30);
constexpr std::size_t kRacesInWindow = 8;
constexpr seconds kRaceWindow(2);

}  // namespace

void StallWatch::note(Kind kind, Duration silence) {
  const std::scoped_lock lock(mutex_);
  std::deque<Duration>& silences = silences_.at(static_cast<std::size_t>(kind));
  silences.push_back(silence);
  if (silences.size() > kSilencesKept) silences.pop_front();
}

// The upper quartile follows a link that gets slower, and ignores the stalls themselves.
StallWatch::Duration StallWatch::threshold(Kind kind) {
  const auto index = static_cast<std::size_t>(kind);
  const std::scoped_lock lock(mutex_);
  std::vector<Duration> silences(silences_.at(index).begin(), silences_.at(index).end());
  if (silences.empty()) return kFirstThresholds.at(index);
  const auto quartile = silences.begin() + (std::ssize(silences) - 1) * 3 / 4;
  std::ranges::nth_element(silences, quartile);
  return std::clamp<Duration>(kTimesTheUsual * *quartile, kLeastThresholds.at(index), kMostThreshold);
}

bool StallWatch::may_race(std::chrono::steady_clock::time_point now) {
  const std::scoped_lock lock(mutex_);
  while (!races_.empty() && now - races_.front() >= kRaceWindow) races_.pop_front();
  if (races_.size() == kRacesInWindow) return false;
  races_.push_back(now);
  return true;
}

}  // namespace tensorferry::remote
