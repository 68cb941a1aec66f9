// One HTTP request, whose answer is read as it arrives. Connections are kept for later requests.
#pragma once
#include <chrono>
#include <memory>
#include <string>

#include "core/source.h"
#include "store/remote/stalls.h"
#include "store/remote/url.h"
#include "tensorferry/error.h"

namespace tensorferry::remote {

// Headers have their names in lower case.
struct HttpRequest {
  std::string method = "GET";
  std::string url;
  Fields headers;
  Bytes body;
  // The loser of a race may still take effect, and at any later time. Clear this where that could do harm.
  bool may_race = true;
};

struct HttpResponse {
  int status = 0;
  Fields headers;
  std::string body;

  [[nodiscard]] bool ok() const { return status / 100 == 2; }
  [[nodiscard]] std::string header(const std::string& name) const { return value_of(headers, name); }
  // Parses the next line before the body. Returns true if that was the last.
  bool add_line(const std::string& line);
};

// Says how a service is reached.
struct Route {
  std::string certificates;  // a file of trusted authorities; by default, the system's
  bool is_nearby = false;    // a local server, which needs no proxy and answers at once
  // A request fails once no byte has moved for this long.
  std::chrono::seconds longest_silence{is_nearby ? 10 : 60};
  // A server that has never answered may take this long to start.
  std::chrono::seconds start_up{is_nearby ? 15 : 0};
};

// A transient failure, which is worth a retry.
struct Setback : Error {
  explicit Setback(const std::string& message, std::chrono::seconds wait = {}, bool throttles = false)
      : Error(Kind::kIo, message), retry_after(wait), is_throttling(throttles) {}

  std::chrono::seconds retry_after;
  bool is_throttling;
};

// One request in progress, for use by one thread. It throws Setback where trying again may help, and never
// follows a redirect.
//
// If the request stalls before its answer begins, a second is sent, and the first to be answered counts. If a
// download stalls after that, it ends in a Setback, so that its reader asks again for the rest.
class HttpCall {
 public:
  // Returns once the headers are there, and with them the body unless the status is a success.
  // Each of the request's earlier `failures` doubles the silence that ends a download.
  HttpCall(const HttpRequest& request, const Route& route,
           std::shared_ptr<StallWatch> stalls = std::make_shared<StallWatch>(), std::int64_t failures = 0);
  HttpCall(const HttpCall&) = delete;
  ~HttpCall();

  [[nodiscard]] const HttpResponse& response() const;
  // Returns where a redirect leads, or else an empty string.
  [[nodiscard]] std::string redirect() const;

  // Fills `out` with the next bytes of the body, or as much of it as there is before the end or a failure.
  // Returns 0 at the end.
  std::int64_t read_some(MutableBytes out);
  // Returns the response with the rest of its body.
  [[nodiscard]] HttpResponse take();

 private:
  class Transfer;

  // Waits for the headers. Returns whether the request was sent more than once.
  bool race(const HttpRequest& request, const Route& route);

  std::shared_ptr<StallWatch> stalls_;
  StallWatch::Kind kind_;
  std::unique_ptr<Transfer> transfer_;
};

}  // namespace tensorferry::remote
