#include "store/remote/credentials.h"

#include <algorithm>

#include "core/error.h"
#include "store/remote/waits.h"

namespace tensorferry::remote {
namespace {

// Metadata servers hand out the next credential only in the last five minutes of the one before.
constexpr std::chrono::minutes kMargin(4);

}  // namespace

void Credentials::fetch() {
  try {
    current_ = fetch_();
  } catch (const Error& error) {
    // A credential that is still valid will do until the next try.
    if (!current_ || current_->expiry <= Clock::now() || error.kind() == Error::Kind::kCancelled) throw;
  }
  const Clock::duration left = current_->expiry - Clock::now();
  renewal_ = current_->expiry - std::min<Clock::duration>(kMargin, left / 2);
}

Credential Credentials::get() {
  const auto lock = Wait().lock(mutex_);
  if (!current_ || Clock::now() >= renewal_) fetch();
  return current_.value_or(Credential());
}

bool Credentials::renew(const Credential& refused) {
  const auto lock = Wait().lock(mutex_);
  if (current_ == refused) fetch();
  return current_ != refused;
}

Error Credentials::explain(const Error& error, std::string_view cloud, std::string_view login) {
  if (get().secret.empty())
    return advise(error, fmt::format("no {} credentials were found, and the bucket is not public.", cloud),
                  login);
  return advise(error, fmt::format("the credentials from {} are not valid, or do not allow it.", origin_));
}

Credentials no_credentials() {
  return {"", [] { return Credential(); }};
}

}  // namespace tensorferry::remote
