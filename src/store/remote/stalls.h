// Tells a stalled request from a slow one, by what a service's other requests have shown.
#pragma once
#include <array>
#include <chrono>
#include <cstdint>
#include <deque>
#include <mutex>

namespace tensorferry::remote {

// A StallWatch is safe to use from several threads at once.
class StallWatch {
 public:
  using Duration = std::chrono::steady_clock::duration;

  // A large upload is silent while the buffers along its way drain, and while the server stores it.
  enum class Kind : std::uint8_t { kRead, kWrite, kUpload };

  // Notes the longest time for which a request moved no byte.
  void note(Kind kind, Duration silence);
  // Returns the silence after which a request counts as stalled.
  [[nodiscard]] Duration threshold(Kind kind);
  // Returns whether another race may start, and counts it. If everything stalls, races only add to the load.
  [[nodiscard]] bool may_race(std::chrono::steady_clock::time_point now);

 private:
  std::mutex mutex_;  // guards all below
  std::array<std::deque<Duration>, 3> silences_;
  std::deque<std::chrono::steady_clock::time_point> races_;
};

}  // namespace tensorferry::remote
