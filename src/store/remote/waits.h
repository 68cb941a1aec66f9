// Waits that end when their job is stopped. The clean-up after a stop goes on, but only while it gets
// answers.
#pragma once
#include <chrono>
#include <mutex>

#include "tensorferry/error.h"

namespace tensorferry::remote {

// A wait checks for a stop this often.
inline constexpr std::chrono::milliseconds kWaitSlice(50);

// One wait for an answer. Every method throws Error::Kind::kCancelled if it should end.
class Wait {
 public:
  void check() const;
  void sleep_for(std::chrono::milliseconds pause) const;
  [[nodiscard]] std::unique_lock<std::timed_mutex> lock(std::timed_mutex& mutex) const;
  [[nodiscard]] std::chrono::steady_clock::duration elapsed() const;

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

[[nodiscard]] bool is_cleaning_up_after_stop();

[[nodiscard]] Error interruption();

}  // namespace tensorferry::remote
