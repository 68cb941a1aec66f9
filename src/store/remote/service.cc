#include "store/remote/service.h"

#include <algorithm>
#include <random>
#include <thread>

#include "core/error.h"
#include "core/stop.h"
#include "core/text.h"
#include "store/remote/json_fields.h"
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

bool may_pass(int status) {
  return status == 408 || status == 429 || (status >= 500 && status != 501 && status != 505);
}

// The Hub tells it in a header such as: RateLimit: "api";r=0;t=55
seconds pause_asked(const Response& response) {
  std::optional<std::int64_t> count = parse_index(response.header("retry-after"));
  for (const std::string& field : split(response.header("ratelimit"), ';')) {
    if (!count && response.status == 429 && field.starts_with("t=")) count = parse_index(field.substr(2));
  }
  return seconds(count.value_or(0));
}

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

std::unique_ptr<Exchange> Service::open(const Request& request, std::initializer_list<int> accepted) {
  std::unique_ptr<Exchange> exchange = send(request);
  const Response& response = exchange->response();
  if (response.ok() || std::ranges::count(accepted, response.status) > 0) return exchange;
  const std::string words = printable(complaint(response).substr(0, 400));
  const std::string message =
      fmt::format("the server answers {}{}{}", response.status, words.empty() ? "" : ": ", words);
  if (may_pass(response.status)) throw Setback(message, pause_asked(response));
  throw explain(Error(Error::Kind::kIo, message), response.status);
}

Response Service::call(std::string_view action, std::string_view subject, const Request& request,
                       std::initializer_list<int> accepted) {
  Response response;
  persist(action, subject, [&] { response = open(request, accepted)->take(); });
  return response;
}

std::unique_ptr<Exchange> Service::send(const Request& request) {
  auto exchange = std::make_unique<Exchange>(request, route_);
  has_answered_ = true;
  return exchange;
}

// As OAuth, Google's APIs and the Hub put it.
std::string Service::complaint(const Response& response) const {
  const Json body = Json::parse(response.body, nullptr, false);
  for (const std::string& words : {text_at(body, "error_description"), text_at(body, "error"),
                                   text_at(field_at(body, "error"), "message")}) {
    if (!words.empty()) return words;
  }
  return {};
}

}  // namespace tensorferry::remote
