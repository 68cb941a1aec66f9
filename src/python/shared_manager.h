// Wraps a Manager for Python, where several threads and signal handlers may call it and a fork may copy it.
#pragma once
#include <unistd.h>

#include "python/interruptible.h"
#include "train/manager.h"

namespace tensorferry::python {

// Every method is called with the GIL.
class SharedManager {
 public:
  // Gives one thread exclusive use of the manager for the Turn's lifetime.
  struct Turn {
    std::unique_lock<std::recursive_timed_mutex> lock;
    Manager* manager;
    Manager* operator->() const { return manager; }
  };

  explicit SharedManager(std::unique_ptr<Manager> manager);
  SharedManager(const SharedManager&) = delete;
  // Waits for background work, unless is_inherited().
  ~SharedManager();

  // Returns whether this process is a fork of the one that made the manager, and so lacks its threads.
  [[nodiscard]] bool is_inherited() const { return process_ != ::getpid(); }
  // Throws Error if is_inherited(). Every method below calls this.
  void require_own_process() const;

  // Locks the manager, for calls to its methods that never wait.
  [[nodiscard]] Turn turn();

  // Runs work(manager) as `call`, and returns its result.
  template <class Work>
  auto run(Interruptible& call, const Work& work) {
    const Turn mine = turn();
    raise_hidden_failure();
    const Running running(*this, call);
    return call.run([&] { return work(*mine.manager); });
  }

  // Behaves like Manager::raise_failure().
  void raise_failure();

 private:
  class Running {
   public:
    Running(SharedManager& owner, Interruptible& call);
    Running(const Running&) = delete;
    ~Running();

   private:
    SharedManager& owner_;
    Interruptible* outer_;
  };

  void raise_hidden_failure();

  struct State {
    std::unique_ptr<Manager> manager;
    std::recursive_timed_mutex mutex;
  };

  pid_t process_ = ::getpid();
  std::unique_ptr<State> state_;
  Interruptible* running_ = nullptr;
  std::exception_ptr hidden_failure_;  // the error of a call that was interrupted just as it failed
};

}  // namespace tensorferry::python
