#include "store/remote/waits.h"

#include <thread>

#include "core/stop.h"

namespace tensorferry::remote {
namespace {

constexpr std::chrono::seconds kCleanUpWait(1);

}  // namespace

void Wait::check() const {
  StopScope::throw_if_stopped();
  if (elapsed() >= kCleanUpWait && is_cleaning_up_after_stop()) throw interruption();
}

void Wait::sleep_for(std::chrono::milliseconds pause) const {
  const auto end = std::chrono::steady_clock::now() + pause;
  for (auto now = std::chrono::steady_clock::now(); now < end; now = std::chrono::steady_clock::now()) {
    std::this_thread::sleep_until(std::min(end, now + kWaitSlice));
    check();
  }
}

std::unique_lock<std::timed_mutex> Wait::lock(std::timed_mutex& mutex) const {
  std::unique_lock lock(mutex, std::defer_lock);
  // ThreadSanitizer follows a timed lock only on the system's clock.
  while (!lock.try_lock_until(std::chrono::system_clock::now() + kWaitSlice)) check();
  return lock;
}

std::chrono::steady_clock::duration Wait::elapsed() const {
  return std::chrono::steady_clock::now() - start_;
}

bool is_cleaning_up_after_stop() { return StopScope::is_cleaning_up() && StopScope::is_any_set(); }

Error interruption() { return {Error::Kind::kCancelled, "interrupted"}; }

}  // namespace tensorferry::remote
