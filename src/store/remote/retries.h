// Decides whether a request that has failed is tried again, and when.
#pragma once
#include <optional>

#include "store/remote/http.h"

namespace tensorferry::remote {

// Counts the attempts at one request.
class Retries {
 public:
  // `most_attempts` is the user's limit, which holds for every kind of failure.
  explicit Retries(std::optional<std::int64_t> most_attempts) : most_attempts_(most_attempts) {}

  // Counts a failure that came `elapsed` after the first attempt began. Returns the pause before the next, or
  // nullopt to give up. Without patience it gives up soon, and the pause is short whatever the server asks.
  [[nodiscard]] std::optional<std::chrono::milliseconds> pause_after(
      const Setback& setback, std::chrono::steady_clock::duration elapsed, bool is_patient);
  [[nodiscard]] std::int64_t failures() const { return failures_; }

 private:
  std::optional<std::int64_t> most_attempts_;
  std::int64_t failures_ = 0;
  std::int64_t excused_ = 0;  // throttled attempts, which do not count towards the default limit
};

// Returns how long `setback` makes a patient request wait at the server's own wish.
[[nodiscard]] std::chrono::seconds pause_asked_by(const Setback& setback);

}  // namespace tensorferry::remote
