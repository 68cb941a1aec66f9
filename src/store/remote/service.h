// Requests to one service, tried again with growing pauses for as long as their failures may pass.
#pragma once
#include <atomic>
#include <functional>

#include "store/remote/exchange.h"

namespace tensorferry::remote {

// Safe to use from several threads at once. By itself it sends requests as they are.
class Service {
 public:
  // The environment is read here, and never by a request.
  explicit Service(Route route = {});
  virtual ~Service() = default;

  // Runs `attempt` until it throws no Setback. Any Error starts with "cannot `action` `subject`".
  void persist(std::string_view action, std::string_view subject, const std::function<void()>& attempt);

  // One attempt. Throws unless the status is a success or is `accepted`.
  [[nodiscard]] std::unique_ptr<Exchange> open(const Request& request,
                                               std::initializer_list<int> accepted = {});

  // As many attempts as it takes to get the whole answer.
  Response call(std::string_view action, std::string_view subject, const Request& request,
                std::initializer_list<int> accepted = {});

  [[nodiscard]] bool has_answered() const { return has_answered_; }

 protected:
  // Where a service adds its credentials, and renews them.
  [[nodiscard]] virtual std::unique_ptr<Exchange> send(const Request& request);
  // The service's own words in an answer that is no success.
  [[nodiscard]] virtual std::string complaint(const Response& response) const;
  // `error` with what would help against that status.
  [[nodiscard]] virtual Error explain(const Error& error, int /*status*/) { return error; }

 private:
  Route route_;
  std::int64_t most_attempts_;
  std::atomic<bool> has_answered_ = false;
};

}  // namespace tensorferry::remote
