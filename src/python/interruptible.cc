#include "python/interruptible.h"

#include <thread>

#include "core/error.h"
#include "core/stop.h"

namespace tensorferry::python {
namespace {

constexpr std::chrono::milliseconds kSignalPoll(50);
// Work that was stopped may wait this long for a store while it cleans up. The next attempt removes the rest.
constexpr std::chrono::milliseconds kCleanupTime(1000);
// Work that was stopped still gets this long to tell the other processes, and so to stay in step with them.
constexpr std::chrono::milliseconds kGraceTime(500);

}  // namespace

void wait_until(const std::function<bool(std::chrono::milliseconds)>& is_ready) {
  for (;;) {
    {
      const nb::gil_scoped_release released;
      if (is_ready(kSignalPoll)) return;
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
}

nb::object wait_for(const nb::callable& call, const nb::callable& poll, const nb::callable& release) {
  nb::object result;
  std::exception_ptr failure;
  std::future<void> done = std::async(std::launch::async, [&] {
    const nb::gil_scoped_acquire gil;
    try {
      result = call();
    } catch (...) {
      failure = std::current_exception();
    }
  });
  const auto join = [&] {
    const nb::gil_scoped_release released;
    done.get();
  };
  const auto start = std::chrono::steady_clock::now();
  try {
    wait_until([&](std::chrono::milliseconds time) {
      if (done.wait_for(time) == std::future_status::ready) return true;
      if (std::chrono::steady_clock::now() - start > kGraceTime) StopScope::throw_if_stopped();
      const nb::gil_scoped_acquire gil;
      poll();
      return false;
    });
  } catch (...) {
    try {
      release();
    } catch (const nb::python_error&) {
      // A second Ctrl-C must not leave this frame while the thread uses it.
    }
    join();
    throw;
  }
  join();
  if (failure) std::rethrow_exception(failure);
  return result;
}

bool Interruptible::pauses_within(std::chrono::milliseconds time) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, time, [&] { return is_over_ || callback_ != nullptr; });
}

void Interruptible::wait_for_pause() {
  wait_until([&](std::chrono::milliseconds time) { return pauses_within(time); });
}

void Interruptible::run_to_end(const std::function<void()>& work) {
  std::exception_ptr failure;
  std::jthread worker([&] {
    try {
      const StopScope cleanup(&cancel_cleanup_, StopScope::Reach::kCleanupToo);
      const StopScope scope(&cancel_);
      work();
    } catch (const std::exception& error) {
      failure = std::current_exception();
      if (as_error(error).kind() != Error::Kind::kCancelled) own_failure_ = failure;
    }
    const std::scoped_lock lock(mutex_);
    is_over_ = true;
    changed_.notify_all();
  });
  for (;; serve_callback()) {
    try {
      if (!cancel_) wait_for_pause();
    } catch (nb::python_error& interrupt) {
      stop(interrupt);
    }
    if (cancel_) {
      const nb::gil_scoped_release released;
      while (!pauses_within(kCleanupTime)) cancel_cleanup_ = true;
    }
    if (is_over_) break;
  }
  worker.join();
  if (interrupt_) std::rethrow_exception(interrupt_);
  if (failure) std::rethrow_exception(failure);
}

void Interruptible::stop(nb::python_error& interrupt) {
  interrupt_ = std::make_exception_ptr(std::move(interrupt));
  cancel_ = true;
}

void Interruptible::call_back(const std::function<void()>& callback) {
  std::unique_lock lock(mutex_);
  callback_ = &callback;
  changed_.notify_all();
  changed_.wait(lock, [&] { return callback_ == nullptr; });
  throw_if_cancelled(&cancel_);
  if (callback_failure_) std::rethrow_exception(std::exchange(callback_failure_, nullptr));
}

void Interruptible::serve_callback() {
  try {
    try {
      if (!cancel_) (*callback_)();
    } catch (nb::python_error& error) {
      if (const std::optional<Error> own = error_from(error)) throw Error(*own);
      if (error.matches(PyExc_Exception)) throw;
      stop(error);  // KeyboardInterrupt and SystemExit do not derive from Exception.
    }
  } catch (...) {
    callback_failure_ = std::current_exception();
  }
  const std::scoped_lock lock(mutex_);
  callback_ = nullptr;
  changed_.notify_all();
}

void interruptibly(Resources& resources, const std::function<void()>& work) {
  Interruptible call;
  resources.cancel = call.cancel();
  call.run(work);
  resources.cancel = nullptr;
}

}  // namespace tensorferry::python
