// Lets a wait deep inside a store end when the job that it serves is cancelled.
#pragma once
#include <atomic>
#include <cstdint>
#include <functional>
#include <future>

namespace tensorferry {

// While a StopScope lives, `flag` stops the waits of the thread that made it. `flag` may be null, and scopes
// may nest.
class StopScope {
 public:
  enum class Reach : std::uint8_t {
    kWork,        // a thread that is cleaning up after an error goes on
    kCleanupToo,  // for a scope that has no kWork scope around it
  };

  explicit StopScope(const std::atomic<bool>* flag, Reach reach = Reach::kWork);
  StopScope(const StopScope&) = delete;
  ~StopScope();

  // Throws Error::Kind::kCancelled if a flag that reaches this thread is set.
  static void throw_if_stopped();

  // Returns whether this thread runs, or works for, a destructor during stack unwinding.
  [[nodiscard]] static bool is_cleaning_up();
  // Returns whether the flag of any enclosing scope is set, even one that does not reach this thread.
  [[nodiscard]] static bool is_any_set();

  // The state that a thread passes to its worker threads, which must end before its scopes do.
  struct Context {
    const StopScope* innermost = nullptr;
    bool is_cleaning_up = false;
  };

  [[nodiscard]] static Context current();
  static void inherit(const Context& context);

 private:
  const std::atomic<bool>* flag_;
  Reach reach_;
  const StopScope* outer_;
};

// Waits until `work` is over. If this thread is stopped first, it throws and `work` goes on.
void await(const std::future<void>& work);
void await(const std::shared_future<void>& work);

// Runs `work` to its end, and sets `cancel` if this thread is stopped meanwhile. It serves the engine, whose
// threads watch only the flag in their Resources.
void forward_stop(std::atomic<bool>& cancel, const std::function<void()>& work);

}  // namespace tensorferry
