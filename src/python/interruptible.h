// Lets Ctrl-C stop a call into the library. Python handles signals only on its main thread and with the GIL,
// so the work gets a thread of its own, and the caller's thread waits for it and for signals.
#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>

#include "python/bindings.h"

namespace tensorferry::python {

// Polls `is_ready` without the GIL until it returns true. `is_ready` blocks for at most the time that it is
// given. Throws any exception that a signal handler raises meanwhile.
void wait_until(const std::function<bool(std::chrono::milliseconds)>& is_ready);

// Returns the result of `call`, a Python function that blocks where no signal reaches it, and runs it on a
// thread of its own. Meanwhile this thread calls `poll`. If it is interrupted or stopped, it calls `release`,
// which must make `call` return, and throws.
nb::object wait_for(const nb::callable& call, const nb::callable& poll, const nb::callable& release);

// One interruptible call. All methods except call_back() are called with the GIL.
class Interruptible {
 public:
  // Runs `work` without the GIL and returns its result. If a signal handler raises, this stops the work,
  // waits for it to end, and throws the handler's exception.
  template <class Work>
  auto run(const Work& work) {
    if constexpr (std::is_void_v<decltype(work())>) {
      run_to_end(work);
    } else {
      std::optional<decltype(work())> result;
      run_to_end([&] { result.emplace(work()); });
      return std::move(result).value();
    }
  }

  // The work calls this to run `callback` with the GIL on the caller's thread, where JAX keeps its mesh. A
  // tensorferry.Error that the callback raises is rethrown as an Error.
  void call_back(const std::function<void()>& callback);

  // Waits until the work has finished or is blocked in call_back().
  void wait_for_pause();

  // Returns the flag that is set when the work should stop.
  [[nodiscard]] const std::atomic<bool>* cancel() const { return &cancel_; }

  // Returns the work's own error, if run() threw a signal handler's exception in its place.
  [[nodiscard]] std::exception_ptr hidden_failure() const { return interrupt_ ? own_failure_ : nullptr; }

 private:
  void run_to_end(const std::function<void()>& work);
  void serve_callback();
  void stop(nb::python_error& interrupt);
  [[nodiscard]] bool pauses_within(std::chrono::milliseconds time);

  std::atomic<bool> cancel_ = false;
  std::atomic<bool> cancel_cleanup_ = false;
  std::exception_ptr interrupt_;
  std::exception_ptr own_failure_;

  std::mutex mutex_;  // guards the rest, which the work does not touch while it pauses
  std::condition_variable changed_;
  const std::function<void()>* callback_ = nullptr;
  std::exception_ptr callback_failure_;
  bool is_over_ = false;
};

template <class Work>
auto interruptibly(const Work& work) {
  return Interruptible().run(work);
}

// This overload also stops the engine, through `resources`.
void interruptibly(Resources& resources, const std::function<void()>& work);

}  // namespace tensorferry::python
