// Sends requests to one service, and retries them with exponential backoff while their failures are
// transient.
#pragma once
#include <atomic>
#include <functional>
#include <optional>
#include <set>

#include "store/remote/credentials.h"
#include "store/remote/http.h"

namespace tensorferry::remote {

// A response whose status is not a success.
struct Refusal {
  int status = 0;
  std::string code;  // `code` and `words` are the service's own
  std::string words;
  std::string region;  // the bucket's region, if S3 gives it
  bool may_pass = false;
  bool is_throttling = false;
  std::chrono::seconds pause{};  // how long the service asks us to wait

  [[nodiscard]] bool is_about_access() const { return status == 401 || status == 403; }
  [[nodiscard]] std::string message() const;
};

// The error for a refusal that trying again would not change.
struct Refused : Error {
  Refused(const Error& error, int answered) : Error(error), status(answered) {}

  int status;
};

// Runs `request`, and returns whether it was refused with the status 403. Any other error is passed on.
[[nodiscard]] bool is_forbidden(const std::function<void()>& request);

// Leads a loop through the pages of a list, and refuses one that has no end.
class Pages {
 public:
  explicit Pages(std::string subject) : subject_(std::move(subject)) {}

  // Returns whether there is another page to ask for with `token`. It may be empty for the first page, and is
  // empty after the last.
  [[nodiscard]] bool goes_on(const std::string& token);

 private:
  std::string subject_;
  std::set<std::string> asked_;
};

// From now on, calls `tell` from any thread for each pause that a server asks for, and when throttling
// lasts. Null ends that.
void watch_pauses(void (*tell)(const std::string& message));

// A Service is safe to use from several threads at once. The base class sends requests as they are.
class Service {
 public:
  // The environment is read here, and never by a request.
  explicit Service(Route route = {});
  virtual ~Service() = default;

  // Runs `attempt` until it throws no Setback. Any Error starts with "cannot `action` `subject`".
  void persist(std::string_view action, std::string_view subject, const std::function<void()>& attempt);

  // Makes one attempt. Throws Setback or Refused unless the status is a success or is `accepted`.
  [[nodiscard]] std::unique_ptr<HttpCall> open(const HttpRequest& request,
                                               std::initializer_list<int> accepted = {});

  // Retries `request` until it gets a complete response that `parse` accepts, and returns the parsed result.
  template <class Parse>
  auto ask(std::string_view action, std::string_view subject, const HttpRequest& request, const Parse& parse,
           std::initializer_list<int> accepted = {}) {
    std::remove_cvref_t<std::invoke_result_t<Parse, HttpResponse>> result;
    persist(action, subject, [&] { result = parse(open(request, accepted)->take()); });
    return result;
  }
  HttpResponse call(std::string_view action, std::string_view subject, const HttpRequest& request,
                    std::initializer_list<int> accepted = {}) {
    return ask(action, subject, request, std::identity(), accepted);
  }
  // Returns the body of the answer.
  [[nodiscard]] std::string post_form(std::string_view action, std::string_view subject,
                                      const std::string& url, const Fields& form);

  [[nodiscard]] bool has_answered() const { return has_answered_; }

 protected:
  // Sends one request. A service overrides it to add its credentials, and to renew them.
  [[nodiscard]] virtual std::unique_ptr<HttpCall> send(const HttpRequest& request);
  // Sends `request` with a bearer token, if there is one, and once more with a new one if that is refused.
  [[nodiscard]] std::unique_ptr<HttpCall> send_with(Credentials& tokens, HttpRequest request);
  // Returns `error` with a likely cause and a fix added.
  [[nodiscard]] virtual Error explain(const Error& error, const Refusal& /*refusal*/) { return error; }
  // Returns whether a bare 503 means that the service throttles, and not that it is down.
  [[nodiscard]] virtual bool throttles_with_503() const { return false; }

 private:
  void announce(const std::string& message, std::chrono::seconds quiet_for);

  Route route_;
  std::optional<std::int64_t> most_attempts_;
  std::shared_ptr<StallWatch> stalls_ = std::make_shared<StallWatch>();
  std::atomic<bool> has_answered_ = false;
  std::atomic<bool> has_failed_clean_up_ = false;  // a clean-up failed, and no request has worked since
  std::atomic<std::chrono::steady_clock::time_point> announced_until_{};
};

}  // namespace tensorferry::remote
