#include <chrono>

#include "core/error.h"
#include "core/parallel.h"

namespace tensorferry {
namespace {

// The next loop usually comes sooner than a sleeping thread would wake.
template <class T>
void await_change(const std::atomic<T>& value, T old) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point patience = Clock::now() + std::chrono::microseconds(100);
  while (value == old && Clock::now() < patience) {
  }
  value.wait(old);
}

}  // namespace

ThreadPool::ThreadPool(int threads, const std::atomic<bool>* cancel) : cancel_(cancel) {
  while (std::ssize(helpers_) + 1 < threads) helpers_.emplace_back([this] { help(); });
}

ThreadPool::~ThreadPool() {
  is_over_ = true;
  ++loops_;
  loops_.notify_all();
}

void ThreadPool::for_each(std::int64_t count, const std::function<void(std::int64_t)>& body) {
  if (count == 1) return body(0);
  body_ = &body;
  count_ = count;
  unfinished_ = static_cast<std::int32_t>(count);
  untaken_ = count;
  ++loops_;
  loops_.notify_all();
  take_turns();
  for (std::int32_t left = unfinished_; left > 0; left = unfinished_) await_change(unfinished_, left);
  throw_if_cancelled(cancel_);
}

void ThreadPool::help() {
  for (std::uint32_t seen = 0; !is_over_; take_turns()) {
    await_change(loops_, seen);
    seen = loops_;
  }
}

// A loop waits only for the iterations that were claimed, never for a worker that has yet to wake.
void ThreadPool::take_turns() {
  for (std::int64_t left = untaken_--; left > 0; left = untaken_--) {
    if (cancel_ == nullptr || !*cancel_) (*body_)(count_ - left);
    if (--unfinished_ == 0) unfinished_.notify_one();
  }
}

}  // namespace tensorferry
