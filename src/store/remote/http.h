// One HTTP request, whose answer is read as it arrives. Connections are kept for later requests.
#pragma once
#include <chrono>
#include <memory>
#include <string>

#include "core/source.h"
#include "store/remote/url.h"
#include "tensorferry/error.h"

namespace tensorferry::remote {

// Headers have their names in lower case.
struct HttpRequest {
  std::string method = "GET";
  std::string url;
  Fields headers;
  Bytes body;
};

struct HttpResponse {
  int status = 0;
  Fields headers;
  std::string body;

  [[nodiscard]] bool ok() const { return status / 100 == 2; }
  [[nodiscard]] std::string header(const std::string& name) const { return value_of(headers, name); }
  // Takes the next line before the body. True if that was the last.
  bool add_line(const std::string& line);
};

// How a service is reached.
struct Route {
  std::string certificates;  // a file of trusted authorities; by default, the system's
  bool is_nearby = false;  // a server of this machine's own, which no proxy reaches and which answers at once
  // An exchange fails once no byte has moved for this long.
  std::chrono::seconds longest_silence{is_nearby ? 10 : 60};
  // How long a server that has never answered may take to start.
  std::chrono::seconds start_up{is_nearby ? 15 : 0};
};

// A failure that may pass.
struct Setback : Error {
  explicit Setback(const std::string& message, std::chrono::seconds wait = {})
      : Error(Kind::kIo, message), retry_after(wait) {}

  std::chrono::seconds retry_after;
};

// For one thread. It throws Setback where trying again may help, and never follows a redirect.
class HttpCall {
 public:
  // Returns once the headers are there, and with them the body unless the status is a success.
  HttpCall(const HttpRequest& request, const Route& route);
  HttpCall(const HttpCall&) = delete;
  ~HttpCall();

  [[nodiscard]] const HttpResponse& response() const;
  // Where a redirect leads, or else empty.
  [[nodiscard]] std::string redirect() const;

  // Fills `out` with the next of the body, or as much of it as there is before the end or a failure. Returns
  // 0 at the end.
  std::int64_t read_some(MutableBytes out);
  // The response with the rest of its body.
  [[nodiscard]] HttpResponse take();

 private:
  class Transfer;
  std::unique_ptr<Transfer> transfer_;
};

}  // namespace tensorferry::remote
