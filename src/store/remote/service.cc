#include "store/remote/service.h"

#include <algorithm>
#include <random>
#include <thread>

#include "core/error.h"
#include "core/stop.h"
#include "core/text.h"
#include "kernel/checksum.h"
#include "store/remote/answers.h"
#include "store/remote/settings.h"

namespace tensorferry::remote {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

// With these pauses, about a minute.
constexpr std::int64_t kAttempts = 14;
// For a service that has never answered, and for cleaning up after an error.
constexpr std::int64_t kFewAttempts = 4;
constexpr milliseconds kFirstPause(50);
constexpr milliseconds kLongestPause(10'000);
// The Hub counts requests over five minutes.
constexpr seconds kLongestAskedPause(300);
// Of up to 1,000 names each.
constexpr std::int64_t kMostPages = 10'000;

// The pauses are uneven, so that the requests which failed together do not come back together.
void pause_after(std::int64_t attempt, seconds asked) {
  const milliseconds most =
      std::min(kFirstPause * (1 << std::min<std::int64_t>(attempt - 1, 16)), kLongestPause);
  const milliseconds pause = most / 2 + most * (std::random_device()() % 512) / 1024;
  const auto end = std::chrono::steady_clock::now() + pause + std::min(asked, kLongestAskedPause);
  for (auto now = std::chrono::steady_clock::now(); now < end; now = std::chrono::steady_clock::now()) {
    std::this_thread::sleep_until(std::min(end, now + kFirstPause));
    StopScope::throw_if_stopped();
  }
}

std::int64_t attempts_allowed() {
  const std::string given = setting({"TENSORFERRY_MAX_ATTEMPTS"}, std::to_string(kAttempts));
  const std::int64_t attempts = parse_index(given).value_or(0);
  if (attempts < 1)
    throw invalid("TENSORFERRY_MAX_ATTEMPTS is a number from 1 up, not '{}'", printable(given));
  return attempts;
}

}  // namespace

std::string Refusal::message() const {
  const std::string said =
      words.empty() || code.empty() || words == code ? std::max(words, code) : words + " (" + code + ")";
  return fmt::format("the server answers {}{}{}", status, said.empty() ? "" : ": ", printable(said));
}

bool Pages::goes_on(const std::string& token) {
  if (token.empty() && !asked_.empty()) return false;
  if (std::ssize(asked_) == kMostPages)
    throw invalid("cannot list {}: it is longer than the limit of {}", printable(subject_),
                  counted(kMostPages, "page"));
  if (asked_.insert(token).second) return true;
  throw Error(Error::Kind::kIo, fmt::format("cannot list {}: its pages go in a circle", printable(subject_)));
}

Service::Service(Route route) : route_(std::move(route)), most_attempts_(attempts_allowed()) {
  if (route_.certificates.empty())
    route_.certificates = setting({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"});
}

void Service::persist(std::string_view action, std::string_view subject,
                      const std::function<void()>& attempt) {
  const auto failure = [&](const Error& error, std::string_view when) {
    return about(fmt::format("cannot {} {}{}", action, printable(subject), when), error);
  };
  for (std::int64_t count = 1;; ++count) {
    try {
      return attempt();
    } catch (const Setback& setback) {
      const bool is_patient = has_answered_ && std::uncaught_exceptions() == 0;
      if (count >= most_attempts_ || (!is_patient && count >= kFewAttempts))
        throw failure(setback, fmt::format(" in {}", counted(count, "attempt")));
      pause_after(count, is_patient ? setback.retry_after : seconds(0));
    } catch (const Error& error) {
      throw error.kind() == Error::Kind::kCancelled ? error : failure(error, "");
    }
  }
}

std::unique_ptr<Exchange> Service::open(const HttpRequest& request, std::initializer_list<int> accepted) {
  std::unique_ptr<Exchange> exchange = send(request);
  const HttpResponse& response = exchange->response();
  if (response.ok() || std::ranges::count(accepted, response.status) > 0) return exchange;
  const Refusal refusal = refusal_in(response);
  if (refusal.may_pass) throw Setback(refusal.message(), refusal.pause);
  throw explain(Error(Error::Kind::kIo, refusal.message()), refusal);
}

std::string Service::post_form(std::string_view action, std::string_view subject, const std::string& url,
                               const Fields& form) {
  const std::string body = query_of(form);
  return call(action, subject,
              {"POST", url, {{"content-type", "application/x-www-form-urlencoded"}}, bytes_of(body)})
      .body;
}

std::unique_ptr<Exchange> Service::send(const HttpRequest& request) {
  auto exchange = std::make_unique<Exchange>(request, route_);
  has_answered_ = true;
  return exchange;
}

std::unique_ptr<Exchange> Service::send_with(Credentials& tokens, HttpRequest request) {
  for (bool may_renew = true;; may_renew = false) {
    const Credential token = tokens.get();
    if (!token.secret.empty()) request.headers["authorization"] = "Bearer " + token.secret;
    std::unique_ptr<Exchange> exchange = Service::send(request);
    if (exchange->response().status != 401 || !may_renew || !tokens.renew(token)) return exchange;
  }
}

}  // namespace tensorferry::remote
