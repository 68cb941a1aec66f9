// Runs several jobs on one store, one call at a time, in an order that a seed decides.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/error.h"
#include "samples.h"
#include "watched_store.h"

namespace tensorferry {

// Only the job whose turn it is runs, so the jobs may share plain variables.
class Interleaving {
 public:
  using Job = std::function<void(std::size_t self)>;

  // A job keeps its turn for `patience` calls on average.
  Interleaving(Random& random, std::int64_t patience) : random_(random), patience_(patience) {}

  void run(const std::vector<Job>& jobs) {
    wakes_.assign(jobs.size(), 0);
    signals_ = std::vector<std::condition_variable>(jobs.size());
    turn_ = random_.between(0, std::ssize(jobs) - 1);
    std::vector<std::jthread> threads;
    for (std::size_t self = 0; self < jobs.size(); ++self) {
      threads.emplace_back([&, self] {
        std::unique_lock lock(mutex_);
        signals_[self].wait(lock, [&] { return turn_ == self; });
        lock.unlock();
        jobs[self](self);
        lock.lock();
        wakes_[self] = kNever;
        pass_turn();
      });
    }
  }

  // Others may run here. With `stalls` they run for a long time, as beside a job that is preempted.
  void pause(std::size_t self, bool stalls = false) {
    std::unique_lock lock(mutex_);
    ++now_;
    if (!stalls && !random_.one_in(patience_)) return;
    if (stalls) wakes_[self] = now_ + random_.between(50, 3000);
    pass_turn();
    signals_[self].wait(lock, [&] { return turn_ == self; });
  }

  // Returns the number of calls so far.
  [[nodiscard]] std::int64_t now() const { return now_; }

 private:
  static constexpr std::int64_t kNever = INT64_MAX;

  void pass_turn() {
    const std::int64_t first = std::ranges::min(wakes_);
    if (first == kNever) return;
    now_ = std::max(now_, first);
    do {
      turn_ = random_.between(0, std::ssize(wakes_) - 1);
    } while (wakes_[turn_] > now_);
    signals_[turn_].notify_all();
  }

  Random& random_;
  const std::int64_t patience_;
  std::mutex mutex_;
  std::vector<std::condition_variable> signals_;
  std::vector<std::int64_t> wakes_;  // for each job, when it can run again
  std::size_t turn_ = 0;
  std::int64_t now_ = 0;
};

// What a file system lacks.
struct Quirks {
  bool shares_locks = true;
  bool exchanges = true;
  bool renames_folders = true;
};

// One life of one job: its view of the store, and the one thing that goes wrong for it.
class Host final : public WatchedStore {
 public:
  enum class Mishap : std::uint8_t { kNone, kKill, kFailedCall, kLostAnswer, kGarbledRead };

  // The mishap strikes at the first fitting call after `calls` calls.
  Host(std::shared_ptr<Store> store, const Quirks& quirks, std::function<void(bool is_change)> pause,
       Mishap mishap, std::int64_t calls)
      : WatchedStore(std::move(store)),
        quirks_(quirks),
        pause_(std::move(pause)),
        mishap_(mishap),
        calls_left_(calls) {}

  // The writes of a job come one by one, so that a seed gives one history.
  [[nodiscard]] Traits traits() const override {
    Traits traits = inner_->traits();
    traits.concurrency = 0;
    return traits;
  }

  std::shared_ptr<void> lock(const std::string& file) override {
    if (quirks_.shares_locks) return WatchedStore::lock(file);
    return stat(file) ? std::make_shared<bool>() : nullptr;
  }

  Renamed rename(const std::string& from, const std::string& to) override {
    if (!quirks_.renames_folders && Location{inner_, from}.is_folder()) return Renamed::kUnsupported;
    return WatchedStore::rename(from, to);
  }

  Renamed exchange(const std::string& a, const std::string& b) override {
    return quirks_.exchanges ? WatchedStore::exchange(a, b) : Renamed::kUnsupported;
  }

  std::function<void(const std::string&)> log;

 private:
  bool strikes(Mishap mishap) {
    if (mishap_ != mishap || calls_left_ > 0) return false;
    if (mishap != Mishap::kKill) mishap_ = Mishap::kNone;
    if (log) log(fmt::format("MISHAP {}", static_cast<int>(mishap)));
    return true;
  }

  void before_call(bool is_change) {
    if (mishap_ != Mishap::kKill || calls_left_ > 0) pause_(is_change);
    --calls_left_;
    if (strikes(Mishap::kKill) || strikes(Mishap::kFailedCall))
      throw Error(Error::Kind::kIo, "the call failed");
  }

  void before_look(const std::string& /*path*/) override { before_call(false); }

  void before_change(const std::string& action, const std::string& path) override {
    before_call(action != "sync");
    if (log && action != "sync") log(action + " " + path);
  }

  void after_change() override {
    if (strikes(Mishap::kLostAnswer)) throw Error(Error::Kind::kIo, "the answer was lost");
  }

  void after_read(MutableBytes bytes) override {
    if (!bytes.empty() && strikes(Mishap::kGarbledRead)) bytes[bytes.size() / 2] ^= std::byte{1};
  }

  const Quirks quirks_;
  const std::function<void(bool)> pause_;
  Mishap mishap_;
  std::int64_t calls_left_;
};

}  // namespace tensorferry
