// Lets a wait deep inside a store end when the job that it serves is called off.
#pragma once
#include <atomic>

namespace tensorferry {

// While it lives, `flag` stops the waits of the thread that made it. `flag` may be null, and scopes may nest.
class StopScope {
 public:
  explicit StopScope(const std::atomic<bool>* flag);
  StopScope(const StopScope&) = delete;
  ~StopScope();

  // Throws Error::Kind::kCancelled if a flag is set, unless the thread is cleaning up after an error.
  static void throw_if_stopped();

  // For threads that work for this one, and end before its scopes do: they pass current() to inherit().
  [[nodiscard]] static const StopScope* current();
  static void inherit(const StopScope* scope);

 private:
  const std::atomic<bool>* flag_;
  const StopScope* outer_;
};

}  // namespace tensorferry
