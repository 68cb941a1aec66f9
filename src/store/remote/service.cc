#include "store/remote/service.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/stop.h"
#include "core/text.h"
#include "kernel/checksum.h"
#include "store/remote/answers.h"
#include "store/remote/at_exit.h"
#include "store/remote/retries.h"
#include "store/remote/settings.h"
#include "store/remote/waits.h"

namespace tensorferry::remote {
namespace {

using std::chrono::seconds;

// Throttling is reported once it has lasted this long, and then once a minute.
constexpr seconds kQuietThrottling(15);
// A page has up to 1,000 names.
constexpr std::int64_t kMostPages = 10'000;

std::atomic<void (*)(const std::string&)> pause_watcher = nullptr;

// Counts the failures of the request that this thread is persisting in.
thread_local std::int64_t failures_so_far = 0;

std::optional<std::int64_t> attempts_allowed() {
  const std::string given = setting({"TENSORFERRY_MAX_ATTEMPTS"});
  if (given.empty()) return std::nullopt;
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

bool is_forbidden(const std::function<void()>& request) try {
  request();
  return false;
} catch (const Refused& refused) {
  if (refused.status != 403) throw;
  return true;
}

bool Pages::goes_on(const std::string& token) {
  if (token.empty() && !asked_.empty()) return false;
  if (std::ssize(asked_) == kMostPages)
    throw invalid("cannot list {}: it is longer than the limit of {}", printable(subject_),
                  counted(kMostPages, "page"));
  if (asked_.insert(token).second) return true;
  throw io_error("cannot list {}: its pages go in a circle", printable(subject_));
}

void watch_pauses(void (*tell)(const std::string& message)) { pause_watcher = tell; }

Service::Service(Route route) : route_(std::move(route)), most_attempts_(attempts_allowed()) {
  if (route_.certificates.empty())
    route_.certificates = setting({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"});
}

void Service::persist(std::string_view action, std::string_view subject,
                      const std::function<void()>& attempt) {
  const auto failure = [&](const Error& error, std::string_view when) {
    return about(fmt::format("cannot {} {}{}", action, printable(subject), when), error);
  };
  // A job that is stopped may have many things to clean up, and has the time to fail at only one.
  if (has_failed_clean_up_ && is_cleaning_up_after_stop()) throw interruption();
  const bool cleans_up = StopScope::is_cleaning_up();
  AtExit note_failure([&] {
    if (cleans_up) has_failed_clean_up_ = true;
  });
  const Wait wait;
  const AtExit leave([outer = failures_so_far] { failures_so_far = outer; });
  for (Retries retries(most_attempts_);;) {
    try {
      failures_so_far = retries.failures();
      attempt();
      note_failure.dismiss();
      has_failed_clean_up_ = false;
      return;
    } catch (const Setback& setback) {
      const bool is_patient = !cleans_up && (has_answered_ || wait.elapsed() < route_.start_up);
      const auto pause = retries.pause_after(setback, wait.elapsed(), is_patient);
      if (!pause) throw failure(setback, fmt::format(" in {}", counted(retries.failures(), "attempt")));
      const std::string problem = fmt::format("{}: {}", printable(subject), setback.what());
      if (const seconds asked = pause_asked_by(setback); is_patient && asked > seconds(0)) {
        announce(fmt::format("{}; waiting {}, as it asks", problem, counted(asked.count(), "second")), asked);
      } else if (setback.is_throttling && wait.elapsed() >= kQuietThrottling) {
        announce(problem + "; waiting for the throttling to end", std::chrono::minutes(1));
      }
      wait.sleep_for(*pause);
    } catch (const Refused& refused) {
      note_failure.dismiss();
      throw Refused(failure(refused, ""), refused.status);
    } catch (const Error& error) {
      throw error.kind() == Error::Kind::kCancelled ? error : failure(error, "");
    }
  }
}

// Reports a pause. If several requests wait out one pause together, only the first reports it.
void Service::announce(const std::string& message, seconds quiet_for) {
  const auto now = std::chrono::steady_clock::now();
  auto until = announced_until_.load();
  if (now < until || !announced_until_.compare_exchange_strong(until, now + quiet_for)) return;
  if (const auto tell = pause_watcher.load()) tell(message);
}

std::unique_ptr<HttpCall> Service::open(const HttpRequest& request, std::initializer_list<int> accepted) {
  std::unique_ptr<HttpCall> call = send(request);
  const HttpResponse& response = call->response();
  if (response.ok() || std::ranges::count(accepted, response.status) > 0) return call;
  const Refusal refusal = refusal_in(response);
  const bool throttles = refusal.is_throttling || (refusal.status == 503 && throttles_with_503());
  if (refusal.may_pass) throw Setback(refusal.message(), refusal.pause, throttles);
  throw Refused(explain(Error(Error::Kind::kIo, refusal.message()), refusal), refusal.status);
}

std::string Service::post_form(std::string_view action, std::string_view subject, const std::string& url,
                               const Fields& form) {
  const std::string body = query_of(form);
  return call(action, subject,
              {"POST", url, {{"content-type", "application/x-www-form-urlencoded"}}, bytes_of(body)})
      .body;
}

std::unique_ptr<HttpCall> Service::send(const HttpRequest& request) {
  auto call = std::make_unique<HttpCall>(request, route_, stalls_, failures_so_far);
  has_answered_ = true;
  return call;
}

std::unique_ptr<HttpCall> Service::send_with(Credentials& tokens, HttpRequest request) {
  for (bool may_renew = true;; may_renew = false) {
    const Credential token = tokens.get();
    if (!token.secret.empty()) request.headers["authorization"] = "Bearer " + token.secret;
    std::unique_ptr<HttpCall> call = Service::send(request);
    if (call->response().status != 401 || !may_renew || !tokens.renew(token)) return call;
  }
}

}  // namespace tensorferry::remote
