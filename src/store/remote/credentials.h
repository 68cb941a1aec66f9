// Reads credentials from where each cloud's own tools keep them. No Error ever quotes one.
#pragma once
#include <chrono>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "tensorferry/error.h"

namespace tensorferry::remote {

using Clock = std::chrono::system_clock;

// With no secret, requests go out unsigned, as a public bucket allows.
struct Credential {
  std::string secret;  // an AWS secret key, or an OAuth access token
  std::string key_id;  // for AWS only, as is `session`
  std::string session;
  Clock::time_point expiry = Clock::time_point::max();

  bool operator==(const Credential&) const = default;
};

// Fetches a credential on its first use, and again before it expires. It is safe to use from several threads.
class Credentials {
 public:
  // `origin` tells a user where they come from.
  Credentials(std::string origin, std::function<Credential()> fetch)
      : origin_(std::move(origin)), fetch_(std::move(fetch)) {}

  [[nodiscard]] Credential get();
  // Call after a service has refused `refused`. Returns whether there is another credential to try.
  bool renew(const Credential& refused);
  // Returns `error`, in which a bucket of `cloud` has denied access, with the likely cause added. `login`
  // tells how to get credentials.
  [[nodiscard]] Error explain(const Error& error, std::string_view cloud, std::string_view login);

 private:
  void fetch();

  std::string origin_;
  std::function<Credential()> fetch_;
  std::timed_mutex mutex_;  // held while it fetches, perhaps for another job
  std::optional<Credential> current_;
  Clock::time_point renewal_;
};

struct AwsProfile;
[[nodiscard]] AwsProfile chosen_aws_profile();
[[nodiscard]] std::string aws_host(std::string_view service, const std::string& region);
[[nodiscard]] Credentials aws_credentials(const AwsProfile& profile, const std::string& region);
[[nodiscard]] Credentials google_credentials();
[[nodiscard]] Credentials no_credentials();

}  // namespace tensorferry::remote
