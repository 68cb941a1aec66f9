// A store that forwards to another, and fails on command.
#pragma once

#include <mutex>

#include "watched_store.h"

namespace tensorferry {

// Every call that changes the store is a step.
class FaultStore final : public WatchedStore {
 public:
  enum class Fault : std::uint8_t {
    kError,  // that step fails, and from then on nothing that takes room succeeds, as on a full disk
    kKill,   // neither that step nor any later one takes effect
  };

  using WatchedStore::WatchedStore;

  // Lets `steps` more steps through, and fails the next.
  void fail_after(std::size_t steps, Fault fault) {
    const std::scoped_lock lock(mutex_);
    cut_ = steps_.size() + steps;
    fault_ = fault;
  }

  // Returns every step that was tried, such as "finish /out/_METADATA".
  [[nodiscard]] std::vector<std::string> steps() const {
    const std::scoped_lock lock(mutex_);
    return steps_;
  }

 private:
  void before_change(const std::string& action, const std::string& path) override {
    const std::scoped_lock lock(mutex_);
    const std::size_t number = steps_.size();
    steps_.push_back(action + " " + path);
    const bool takes_room = action != "remove" && action != "swap";
    if (number == cut_ || (number > cut_ && (fault_ == Fault::kKill || takes_room)))
      throw Error(Error::Kind::kIo, "cut at " + steps_[cut_]);
  }

  mutable std::mutex mutex_;
  std::vector<std::string> steps_;
  std::size_t cut_ = SIZE_MAX;
  Fault fault_ = Fault::kError;
};

}  // namespace tensorferry
