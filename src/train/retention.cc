// Keeps the list of a run's steps, and removes those that retention drops, apart from the saves.
#include "core/error.h"
#include "core/stop.h"
#include "train/confirm.h"
#include "train/manager.h"
#include "train/messages.h"

namespace tensorferry {
namespace {

// A write that a server still holds after this long has timed out there.
constexpr double kLateWriteSeconds = 900;

}  // namespace

std::set<std::int64_t> Manager::listed_steps() {
  const std::scoped_lock lock(mutex_);
  return listed_;
}

void Manager::set_listing(Listing listing, std::optional<std::set<std::int64_t>> steps) {
  const std::scoped_lock lock(mutex_);
  listing_ = listing;
  if (steps) listed_ = std::move(*steps);
}

// Every process calls it once `durable` is committed in the persistent folder.
void Manager::retire(std::int64_t durable, ProcessGroup& group) {
  std::unique_lock lock(mutex_);
  if (listing_ != Listing::kCurrent) {
    lock.unlock();
    await_retiring();
    const std::string steps = group.broadcast([&] { return pack(confirmed_steps(persistent_)); });
    set_listing(Listing::kCurrent, unpack<std::set<std::int64_t>>(steps));
    lock.lock();
  }
  std::set<std::int64_t> spared;
  for (const auto& [step, version] : damaged_) spared.insert(step);
  listed_.insert(durable);
  for (const std::int64_t step : persistent_.dropped(options_.retention, listed_, durable, spared))
    listed_.erase(step);
  if (group.rank() != 0) return;
  retiring_up_to_ = std::max(retiring_up_to_, durable);
  retiring_ = std::async(std::launch::async, [this, durable, known = listed_, earlier = retiring_]() mutable {
    if (earlier.valid()) std::exchange(earlier, {}).wait();
    remove_old_steps(durable, known);
  });
}

// The steps that count towards the limit are looked at again, since only whole ones may stand in for older
// ones. Those of `known` that are kept for good are not.
void Manager::remove_old_steps(std::int64_t durable, const std::set<std::int64_t>& known) try {
  const Retention& retention = options_.retention;
  unmark_changed_steps();
  const std::set<std::int64_t> spared = damaged_steps();
  std::set<std::int64_t> for_good =
      retention.newest == 0 ? known : persistent_.dropped({retention.newest}, known, durable, spared);
  if (retention.newest > 0)
    std::erase_if(for_good,
                  [&](std::int64_t step) { return retention.period == 0 || step % retention.period != 0; });
  std::vector<RemovedStep> removed = persistent_.retire(
      durable,
      [&](const std::set<std::int64_t>& finished) {
        return persistent_.dropped(retention, finished, durable, spared);
      },
      for_good);
  if (persistent_.folder().store->traits().is_remote) {
    persistent_.remove_again(removed_);
    std::erase_if(removed_, [](const RemovedStep& step) { return step.since.seconds() > kLateWriteSeconds; });
    append(removed_, std::move(removed));
  }
  // A job that died while it resumed leaves this.
  if (local_ && group_->size() > 1 && !std::exchange(has_cleared_relay_, true))
    persistent_.folder().store->remove((persistent_.folder() / kRelayFolder).path);
} catch (const std::exception& error) {
  const std::scoped_lock lock(mutex_);
  if (!retiring_failure_) retiring_failure_ = std::make_exception_ptr(as_error(error));
}

// Waits for the removals in progress, unless they concern only steps before `from_step`.
void Manager::await_retiring(std::int64_t from_step) {
  std::unique_lock lock(mutex_);
  if (!retiring_.valid() || retiring_up_to_ < from_step) return;
  const std::shared_future<void> retiring = retiring_;
  lock.unlock();
  await(retiring);
}

void Manager::raise_retiring_failure() {
  const std::scoped_lock lock(mutex_);
  if (retiring_failure_) std::rethrow_exception(std::exchange(retiring_failure_, nullptr));
}

// The other processes would not learn of an error here, so in a job it is a note.
void Manager::join_retiring() {
  await_retiring();
  try {
    raise_retiring_failure();
  } catch (const Error& error) {
    if (group_->size() == 1) throw;
    const std::scoped_lock lock(mutex_);
    notes_.push_back("an old step could not be removed: " + first_line(error));
  }
}

// Every step with a pending copy stays, and the newest of them counts towards the retention limit.
void Manager::retire_local(std::int64_t durable) {
  std::set<std::int64_t> spared = damaged_steps();
  std::optional<std::int64_t> newest_due;
  for (const auto& [step, due] : pending_copies()) {
    if (newest_due) spared.insert(*newest_due);
    newest_due = step;
  }
  local_.value().retire(durable, options_.local_retention, spared, newest_due);
}

}  // namespace tensorferry
