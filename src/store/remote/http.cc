#include "store/remote/http.h"

#include <curl/curl.h>
#include <fmt/format.h>
#include <glob.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <cstring>
#include <mutex>
#include <vector>

#include "core/error.h"
#include "core/text.h"
#include "store/remote/fork_guard.h"
#include "store/remote/waits.h"

namespace tensorferry::remote {
namespace {

constexpr long kBufferBytes = 128 * kKiB;
constexpr long kConnectSeconds = 10;
constexpr long kNearbySeconds = 2;
constexpr std::size_t kMostIdle = 128;
// The kernel holds no more of an upload than this beside what is under way, so what it takes shows progress.
constexpr int kUnsentBytes = kMiB;
constexpr std::int64_t kUploadFromBytes = 256 * kKiB;
constexpr std::int64_t kMaxBodyBytes = 64 * kMiB;
// libcurl 7.88 has no limit of its own.
constexpr std::size_t kMaxHeaderBytes = 256 * kKiB;
constexpr std::int64_t kMaxErrorBytes = 64 * kKiB;

// Keeps idle multi handles, which own the open connections. Use it under a ForkGuard.
class Pool {
 public:
  // It is never destroyed, since a save may still be running while the process exits.
  static Pool& instance() {
    static Pool& pool = *new Pool();
    return pool;
  }

  CURLM* take() {
    const std::scoped_lock lock(mutex_);
    // After a fork the sockets are the parent's, and even closing them would disturb it.
    if (std::exchange(process_, ::getpid()) != ::getpid()) idle_.clear();
    if (idle_.empty()) return curl_multi_init();
    CURLM* multi = idle_.back();
    idle_.pop_back();
    return multi;
  }

  void give_back(CURLM* multi) {
    const std::scoped_lock lock(mutex_);
    idle_.size() < kMostIdle ? idle_.push_back(multi) : void(curl_multi_cleanup(multi));
  }

 private:
  Pool() { curl_global_init(CURL_GLOBAL_DEFAULT); }

  std::mutex mutex_;
  pid_t process_ = 0;
  std::vector<CURLM*> idle_;
};

struct Authorities {
  const char* file = nullptr;
  const char* folder = nullptr;
};

// Finds the system's certificate authorities, since a wheel's libcurl knows of none. Debian's folder of
// hashed names comes first, as it spares each connection the parsing of the entire bundle. On other systems
// that folder may hold only the few authorities that an administrator has put there.
Authorities system_authorities() {
  constexpr const char* kDebianBundle = "/etc/ssl/certs/ca-certificates.crt";
  const auto is_readable = [](const char* file) { return ::access(file, R_OK) == 0; };
  glob_t hashed{};
  const bool has_hashes = ::glob("/etc/ssl/certs/*.0", GLOB_NOSORT, nullptr, &hashed) == 0;
  ::globfree(&hashed);
  const Authorities folder{.folder = has_hashes ? "/etc/ssl/certs" : nullptr};
  if (has_hashes && is_readable(kDebianBundle) && is_readable("/etc/debian_version")) return folder;
  for (const char* file :
       {kDebianBundle, "/etc/pki/tls/certs/ca-bundle.crt",
        "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (is_readable(file)) return {.file = file, .folder = folder.folder};
  }
  return folder;
}

bool may_pass(CURLcode code) {
  constexpr std::array kLasting{
      CURLE_UNSUPPORTED_PROTOCOL,     CURLE_URL_MALFORMAT,     CURLE_OUT_OF_MEMORY, CURLE_WRITE_ERROR,
      CURLE_PEER_FAILED_VERIFICATION, CURLE_SSL_CACERT_BADFILE};
  return std::ranges::count(kLasting, code) == 0;
}

StallWatch::Kind kind_of(const HttpRequest& request) {
  if (request.method == "GET" || request.method == "HEAD") return StallWatch::Kind::kRead;
  return std::ssize(request.body) < kUploadFromBytes ? StallWatch::Kind::kWrite : StallWatch::Kind::kUpload;
}

int limit_unsent_bytes(void* /*unused*/, curl_socket_t socket, curlsocktype /*purpose*/) {
  ::setsockopt(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &kUnsentBytes, sizeof kUnsentBytes);
  return CURL_SOCKOPT_OK;
}

}  // namespace

class HttpCall::Transfer {
 public:
  Transfer() {
    const ForkGuard guard;
    multi_ = Pool::instance().take();
    easy_ = curl_easy_init();
  }
  Transfer(const Transfer&) = delete;

  ~Transfer() {
    const ForkGuard guard;
    // Unless libcurl has seen the answer end, it closes the connection.
    int running = 0;
    room_ = {};
    if (!result_ && has_headers_) curl_multi_perform(multi_, &running);
    curl_multi_remove_handle(multi_, easy_);
    curl_easy_cleanup(easy_);
    curl_slist_free_all(header_lines_);
    Pool::instance().give_back(multi_);
  }

  static std::unique_ptr<Transfer> start(const HttpRequest& request, const Route& route) {
    auto transfer = std::make_unique<Transfer>();
    transfer->prepare(request, route);
    return transfer;
  }

  [[nodiscard]] bool has_headers() const { return has_headers_; }
  [[nodiscard]] bool is_over() const { return result_.has_value(); }
  // Where a kept connection breaks, libcurl sends the request again silently.
  [[nodiscard]] bool was_repeated() const { return times_sent_ > 1; }
  [[nodiscard]] StallWatch::Duration silence() const { return silence_.elapsed(); }

  // Does what can be done without waiting, and times out on silence. libcurl's own limit is a minimum speed,
  // which S3 falls below when it keeps a slow request alive with a space now and then.
  void advance() {
    const ForkGuard guard;
    int count = 0;
    longest_silence = std::max(longest_silence, silence());
    if (curl_multi_perform(multi_, &count) != CURLM_OK) result_ = CURLE_FAILED_INIT;
    if (const CURLMsg* message = curl_multi_info_read(multi_, &count)) result_ = message->data.result;
    if (const std::int64_t now = bytes_moved(); std::exchange(moved_, now) != now) silence_ = {};
    if (!result_ && silence() >= silence_limit) result_ = CURLE_OPERATION_TIMEDOUT;
  }

  // Waits briefly for something to do.
  void poll() {
    curl_multi_poll(multi_, nullptr, 0, kWaitSlice.count(), nullptr);
    silence_.check();
  }

  [[noreturn]] void throw_failure() const {
    const CURLcode code = result_.value_or(CURLE_OK) == CURLE_OK ? CURLE_GOT_NOTHING : *result_;
    const char* reason = code == CURLE_WRITE_ERROR ? "its headers are too long" : curl_easy_strerror(code);
    const std::string message = fmt::format("{}: {}", printable(origin_of(url)), reason);
    if (may_pass(code)) throw Setback(message);
    const bool is_trust = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
    throw advise(
        Error(Error::Kind::kIo, message), {},
        is_trust ? "set SSL_CERT_FILE to a file with the authority that signed its certificate" : "");
  }

  std::int64_t read_some(MutableBytes out) {
    const std::size_t early = std::min(out.size(), spare_.size() - spare_used_);
    std::memcpy(out.data(), spare_.data() + spare_used_, early);
    spare_used_ += early;
    room_ = out.subspan(early);
    if (!room_.empty()) {
      spare_.clear();
      spare_used_ = 0;
      if (std::exchange(is_paused_, false)) {
        const ForkGuard guard;
        curl_easy_pause(easy_, CURLPAUSE_CONT);
      }
      fill_room();
    }
    const std::int64_t count = std::ssize(out) - std::ssize(std::exchange(room_, {}));
    if (count == 0 && result_ != CURLE_OK) throw_failure();
    return count;
  }

  // Reads the rest of the body. Returns false if there is more than `limit`.
  bool read_body(std::int64_t limit) {
    std::array<char, 16 * kKiB> piece;
    while (const std::int64_t count = read_some(std::as_writable_bytes(std::span(piece)))) {
      response.body.append(piece.data(), count);
      if (std::ssize(response.body) > limit) return false;
    }
    return true;
  }

  HttpResponse response;
  std::string url;
  StallWatch::Duration silence_limit{};  // the silence at which the transfer fails
  StallWatch::Duration longest_silence{};

 private:
  template <class Value>
  void set(CURLoption option, Value value) {
    curl_easy_setopt(easy_, option, value);
  }

  void prepare(const HttpRequest& request, const Route& route) {
    const ForkGuard guard;
    static const Authorities system = system_authorities();
    const Authorities trusted = route.certificates.empty() ? system : Authorities{route.certificates.c_str()};
    url = request.url;
    std::ignore = origin_of(url);  // refuses every other protocol
    set(CURLOPT_URL, url.c_str());
    set(CURLOPT_PATH_AS_IS, 1L);
    set(CURLOPT_CUSTOMREQUEST, request.method.c_str());
    set(CURLOPT_NOBODY, request.method == "HEAD" ? 1L : 0L);
    set(CURLOPT_USERAGENT, "tensorferry");
    set(CURLOPT_NOSIGNAL, 1L);
    // A connection for each transfer carries more than one that is shared.
    set(CURLOPT_HTTP_VERSION, CURL_HTTP_VERSION_1_1);
    set(CURLOPT_CAINFO, trusted.file);
    set(CURLOPT_CAPATH, trusted.folder);
    set(CURLOPT_PROXY_CAINFO, system.file);
    set(CURLOPT_PROXY_CAPATH, system.folder);
    set(CURLOPT_BUFFERSIZE, kBufferBytes);
    set(CURLOPT_UPLOAD_BUFFERSIZE, kBufferBytes);
    set(CURLOPT_CONNECTTIMEOUT, route.is_nearby ? kNearbySeconds : kConnectSeconds);
#if LIBCURL_VERSION_NUM >= 0x075700
    // Otherwise, ending a transfer waits for its host's name to be looked up.
    set(CURLOPT_QUICK_EXIT, 1L);
#endif
    set(CURLOPT_SOCKOPTFUNCTION, limit_unsent_bytes);
    silence_limit = route.longest_silence;
    if (route.is_nearby) set(CURLOPT_NOPROXY, "*");
    set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    set(CURLOPT_HEADERFUNCTION, on_header);
    set(CURLOPT_HEADERDATA, this);
    set(CURLOPT_WRITEFUNCTION, on_body);
    set(CURLOPT_WRITEDATA, this);
    if (request.method != "GET" && request.method != "HEAD") {
      request_line_ = request.method + " ";
      set(CURLOPT_DEBUGFUNCTION, on_trace);
      set(CURLOPT_DEBUGDATA, this);
      set(CURLOPT_VERBOSE, 1L);
    }
    Fields headers = request.headers;
    if (request.method == "PUT" || request.method == "POST") {
      set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
      set(CURLOPT_POSTFIELDS, request.body.empty() ? "" : reinterpret_cast<const char*>(request.body.data()));
      headers.try_emplace("content-type", "application/octet-stream");
      headers["expect"] = "";  // asking whether to go on would cost a round trip
    }
    for (const auto& [name, value] : headers) {
      if (value.find_first_of("\r\n") != std::string::npos)
        throw invalid("the value for the header {} has a line break in it", name);
      header_lines_ = curl_slist_append(header_lines_, fmt::format("{}: {}", name, value).c_str());
    }
    set(CURLOPT_HTTPHEADER, header_lines_);
    curl_multi_add_handle(multi_, easy_);
  }

  [[nodiscard]] std::int64_t bytes_moved() const {
    curl_off_t sent = 0;
    curl_off_t received = 0;
    curl_easy_getinfo(easy_, CURLINFO_SIZE_UPLOAD_T, &sent);
    curl_easy_getinfo(easy_, CURLINFO_SIZE_DOWNLOAD_T, &received);
    return sent + received + header_bytes_;
  }

  // The time that the caller took since its last read is no silence of the server's.
  void fill_room() {
    for (silence_ = {}; !result_; poll()) {
      advance();
      if (result_ || room_.empty()) return;
    }
  }

  static int on_trace(CURL* /*easy*/, curl_infotype kind, char* data, std::size_t size, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    if (kind == CURLINFO_HEADER_OUT && std::string_view(data, size).starts_with(transfer.request_line_))
      ++transfer.times_sent_;
    return 0;
  }

  static std::size_t on_header(char* data, std::size_t /*one*/, std::size_t size, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    transfer.header_bytes_ += size;
    if (transfer.header_bytes_ > kMaxHeaderBytes) return 0;
    if (!transfer.has_headers_) transfer.has_headers_ = transfer.response.add_line({data, size});
    return size;
  }

  static std::size_t on_body(char* data, std::size_t /*one*/, std::size_t size, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    if (std::ssize(transfer.spare_) >= kBufferBytes) {
      transfer.is_paused_ = true;
      return CURL_WRITEFUNC_PAUSE;
    }
    const std::size_t taken = std::min(size, transfer.room_.size());
    if (taken > 0) std::memcpy(transfer.room_.data(), data, taken);
    transfer.room_ = transfer.room_.subspan(taken);
    transfer.spare_.append(data + taken, size - taken);
    return size;
  }

  CURLM* multi_;
  CURL* easy_;
  Wait silence_;  // began when the last byte moved
  std::int64_t moved_ = 0;
  curl_slist* header_lines_ = nullptr;
  std::string request_line_;  // how the request line begins
  int times_sent_ = 0;        // counted only for a request that changes something
  std::size_t header_bytes_ = 0;
  bool has_headers_ = false;
  bool is_paused_ = false;
  std::optional<CURLcode> result_;
  MutableBytes room_;  // what is left of the caller's buffer
  std::string spare_;  // what arrived when the caller's buffer was full
  std::size_t spare_used_ = 0;
};

bool HttpResponse::add_line(const std::string& line) {
  if (line.starts_with("HTTP/")) {
    *this = {static_cast<int>(parse_index(line.substr(line.find(' ') + 1, 3)).value_or(0))};
  } else if (const std::size_t colon = line.find(':'); colon != std::string::npos) {
    headers[boost::to_lower_copy(line.substr(0, colon))] = boost::trim_copy(line.substr(colon + 1));
  }
  return status >= 200 && line.find_first_not_of("\r\n") == std::string::npos;
}

bool HttpCall::race(const HttpRequest& request, const Route& route) {
  StallWatch::Duration threshold = stalls_->threshold(kind_);
  std::unique_ptr<Transfer> rival;
  for (bool has_raced = false;;) {
    transfer_->advance();
    if (rival && !transfer_->has_headers()) {
      rival->advance();
      if (rival->has_headers() || transfer_->is_over()) std::swap(transfer_, rival);
      if (rival->is_over()) rival.reset();
    }
    if (transfer_->has_headers()) return has_raced || transfer_->was_repeated();
    if (transfer_->is_over()) transfer_->throw_failure();
    Transfer& livelier = rival && rival->silence() < transfer_->silence() ? *rival : *transfer_;
    const bool is_stalled = request.may_race && !route.is_nearby && livelier.silence() >= threshold;
    if (is_stalled && stalls_->may_race(std::chrono::steady_clock::now())) {
      rival = Transfer::start(request, route);
      has_raced = true;
      threshold *= 2;
    } else {
      livelier.poll();
    }
  }
}

HttpCall::HttpCall(const HttpRequest& request, const Route& route, std::shared_ptr<StallWatch> stalls,
                   std::int64_t failures)
    : stalls_(std::move(stalls)), kind_(kind_of(request)), transfer_(Transfer::start(request, route)) {
  const bool was_repeated = race(request, route);
  const int status = response().status;
  if (kind_ == StallWatch::Kind::kRead) {
    const StallWatch::Duration patience =
        stalls_->threshold(kind_) * (1 << std::min<std::int64_t>(failures, 8));
    transfer_->silence_limit = std::min(transfer_->silence_limit, patience);
  } else if (was_repeated && (status == 400 || status == 404 || status == 409 || status == 412)) {
    // The other request may have worked, and be the reason for this answer.
    throw Setback(fmt::format("{}: the connection broke or stalled", printable(origin_of(request.url))));
  }
  try {
    if (!response().ok()) transfer_->read_body(kMaxErrorBytes);
  } catch (const Setback&) {
    // A server that refuses an upload may hang up on it. The status says enough.
  }
}

HttpCall::~HttpCall() {
  if (response().ok()) stalls_->note(kind_, transfer_->longest_silence);
}

const HttpResponse& HttpCall::response() const { return transfer_->response; }

std::int64_t HttpCall::read_some(MutableBytes out) { return transfer_->read_some(out); }

HttpResponse HttpCall::take() {
  if (response().ok() && !transfer_->read_body(kMaxBodyBytes)) {
    throw invalid("an answer from {} is longer than the limit of {}", printable(origin_of(transfer_->url)),
                  format_bytes(kMaxBodyBytes));
  }
  return std::move(transfer_->response);
}

std::string HttpCall::redirect() const {
  return response().status / 100 == 3 ? followed(transfer_->url, response().header("location")) : "";
}

}  // namespace tensorferry::remote
