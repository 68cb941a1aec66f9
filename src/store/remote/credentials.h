// Credentials from where each cloud's own tools keep them. No Error ever quotes one.
#pragma once
#include <chrono>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

namespace tensorferry::remote {

using Clock = std::chrono::system_clock;

// With no secret, requests go out unsigned, as a public bucket allows.
struct Credential {
  std::string secret;  // an AWS secret key, or an OAuth access token
  std::string key_id;  // AWS only, as is the next
  std::string session;
  Clock::time_point expiry = Clock::time_point::max();

  bool operator==(const Credential&) const = default;
};

// Fetches a credential on its first use, and again before it expires. Safe to use from several threads.
class Credentials {
 public:
  // `origin` tells a user where they come from.
  Credentials(std::string origin, std::function<Credential()> fetch)
      : origin_(std::move(origin)), fetch_(std::move(fetch)) {}

  [[nodiscard]] const std::string& origin() const { return origin_; }
  [[nodiscard]] Credential get();
  // After a service has refused `refused`. Returns whether there is another to try.
  bool renew(const Credential& refused);

 private:
  void fetch();

  std::string origin_;
  std::function<Credential()> fetch_;
  std::mutex mutex_;
  std::optional<Credential> current_;
  Clock::time_point renewal_;
};

// A setting of the chosen AWS profile, or empty.
[[nodiscard]] std::string aws_profile_setting(const std::string& key);
[[nodiscard]] Credentials aws_credentials(const std::string& region);
[[nodiscard]] Credentials google_credentials();
[[nodiscard]] Credentials no_credentials();

}  // namespace tensorferry::remote
