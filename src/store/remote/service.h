// Requests to one service, tried again with growing pauses for as long as their failures may pass.
#pragma once
#include <atomic>
#include <functional>
#include <set>

#include "store/remote/credentials.h"
#include "store/remote/http.h"

namespace tensorferry::remote {

// An answer that is no success.
struct Refusal {
  int status = 0;
  std::string code;  // this and the next are the service's own
  std::string words;
  std::string region;  // of the bucket, if S3 tells it
  bool may_pass = false;
  std::chrono::seconds pause{};  // that it asks for

  [[nodiscard]] bool is_about_access() const { return status == 401 || status == 403; }
  [[nodiscard]] std::string message() const;
};

// The error for a refusal that trying again would not change.
struct Refused : Error {
  Refused(const Error& error, int answered) : Error(error), status(answered) {}

  int status;
};

// Runs `request`, and returns whether it was refused with the status 403. Any other error passes.
[[nodiscard]] bool is_forbidden(const std::function<void()>& request);

// Leads a loop through the pages of a list, and refuses one that has no end.
class Pages {
 public:
  explicit Pages(std::string subject) : subject_(std::move(subject)) {}

  // `token` asks for the next page. It may be empty for the first, and is empty after the last.
  [[nodiscard]] bool goes_on(const std::string& token);

 private:
  std::string subject_;
  std::set<std::string> asked_;
};

// From now on `tell` hears, from any thread, of each pause that a server asks for. Null ends that.
void watch_pauses(void (*tell)(const std::string& message));

// Safe to use from several threads at once. By itself it sends requests as they are.
class Service {
 public:
  // The environment is read here, and never by a request.
  explicit Service(Route route = {});
  virtual ~Service() = default;

  // Runs `attempt` until it throws no Setback. Any Error starts with "cannot `action` `subject`".
  void persist(std::string_view action, std::string_view subject, const std::function<void()>& attempt);

  // One attempt. Throws Setback or Refused unless the status is a success or is `accepted`.
  [[nodiscard]] std::unique_ptr<HttpCall> open(const HttpRequest& request,
                                               std::initializer_list<int> accepted = {});

  // As many attempts as it takes to get a whole answer that `parse` accepts.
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
  // Where a service adds its credentials, and renews them.
  [[nodiscard]] virtual std::unique_ptr<HttpCall> send(const HttpRequest& request);
  // Sends it with a bearer token, if there is one, and once more with a new one if that is refused.
  [[nodiscard]] std::unique_ptr<HttpCall> send_with(Credentials& tokens, HttpRequest request);
  // `error` with what would help against it.
  [[nodiscard]] virtual Error explain(const Error& error, const Refusal& /*refusal*/) { return error; }

 private:
  void announce(std::string_view subject, const Setback& setback, std::chrono::seconds pause);

  Route route_;
  std::int64_t most_attempts_;
  std::atomic<bool> has_answered_ = false;
  std::atomic<bool> has_failed_clean_up_ = false;  // and no request has worked since
  std::atomic<std::chrono::steady_clock::time_point> announced_until_{};
};

}  // namespace tensorferry::remote
