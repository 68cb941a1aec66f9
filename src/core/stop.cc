#include "core/stop.h"

#include <chrono>
#include <exception>

#include "core/error.h"

namespace tensorferry {
namespace {

constexpr std::chrono::milliseconds kStopPoll(20);

thread_local const StopScope* innermost = nullptr;
thread_local bool helps_cleaning_up = false;

template <class Future>
void await_future(const Future& work) {
  if (innermost == nullptr) return work.wait();
  while (work.wait_for(kStopPoll) == std::future_status::timeout) StopScope::throw_if_stopped();
}

}  // namespace

StopScope::StopScope(const std::atomic<bool>* flag, Reach reach)
    : flag_(flag), reach_(reach), outer_(std::exchange(innermost, this)) {}

StopScope::~StopScope() { innermost = outer_; }

bool StopScope::is_cleaning_up() { return helps_cleaning_up || std::uncaught_exceptions() > 0; }

bool StopScope::is_any_set() {
  for (const StopScope* scope = innermost; scope != nullptr; scope = scope->outer_) {
    if (scope->flag_ != nullptr && *scope->flag_) return true;
  }
  return false;
}

StopScope::Context StopScope::current() { return {innermost, is_cleaning_up()}; }

void StopScope::inherit(const Context& context) {
  innermost = context.innermost;
  helps_cleaning_up = context.is_cleaning_up;
}

void StopScope::throw_if_stopped() {
  const StopScope* scope = innermost;
  while (scope != nullptr && scope->reach_ == Reach::kWork && is_cleaning_up()) scope = scope->outer_;
  for (; scope != nullptr; scope = scope->outer_) throw_if_cancelled(scope->flag_);
}

void await(const std::future<void>& work) { await_future(work); }

void await(const std::shared_future<void>& work) { await_future(work); }

void forward_stop(std::atomic<bool>& cancel, const std::function<void()>& work) {
  const StopScope::Context context = StopScope::current();
  if (context.innermost == nullptr) return work();
  std::future<void> done = std::async(std::launch::async, [&] {
    StopScope::inherit(context);
    work();
  });
  try {
    await(done);
    // The work may have seen the stop first, and ended between two polls.
    StopScope::throw_if_stopped();
  } catch (const Error&) {
    cancel = true;
  }
  done.get();
}

}  // namespace tensorferry
