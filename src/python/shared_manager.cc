#include "python/shared_manager.h"

#include "core/error.h"

namespace tensorferry::python {

SharedManager::SharedManager(std::unique_ptr<Manager> manager) : state_(std::make_unique<State>()) {
  state_->manager = std::move(manager);
}

SharedManager::~SharedManager() {
  // A child must neither wait for its parent's threads nor clean up their save.
  if (is_inherited()) std::ignore = state_.release();
  // The manager's threads may need the GIL to finish.
  const nb::gil_scoped_release released;
  state_.reset();
}

void SharedManager::require_own_process() const {
  if (!is_inherited()) return;
  throw advise(
      invalid("this manager belongs to process {}, and process {} is a fork of it", process_, ::getpid()), {},
      "make a CheckpointManager in this process");
}

SharedManager::Turn SharedManager::turn() {
  require_own_process();
  std::unique_lock lock(state_->mutex, std::try_to_lock);
  if (!lock) wait_until([&](std::chrono::milliseconds time) { return lock.try_lock_for(time); });
  // This thread is in a signal handler or a callback of its own call.
  if (running_ != nullptr) running_->wait_for_pause();
  return {std::move(lock), state_->manager.get()};
}

void SharedManager::raise_failure() {
  const Turn mine = turn();
  raise_hidden_failure();
  mine->raise_failure();
}

void SharedManager::raise_hidden_failure() {
  if (hidden_failure_) std::rethrow_exception(std::exchange(hidden_failure_, nullptr));
}

SharedManager::Running::Running(SharedManager& owner, Interruptible& call)
    : owner_(owner), outer_(std::exchange(owner.running_, &call)) {}

SharedManager::Running::~Running() {
  const Interruptible* call = std::exchange(owner_.running_, outer_);
  if (call->hidden_failure()) owner_.hidden_failure_ = call->hidden_failure();
}

}  // namespace tensorferry::python
