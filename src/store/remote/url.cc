#include "store/remote/url.h"

#include <curl/curl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "store/store.h"

namespace tensorferry::remote {
namespace {

using CurlText = std::unique_ptr<char, decltype(&curl_free)>;

class HttpUrl {
 public:
  explicit HttpUrl(const std::string& url) { go_to(url); }

  bool go_to(const std::string& link) {
    return curl_url_set(handle_.get(), CURLUPART_URL, link.c_str(), 0) == CURLUE_OK;
  }

  std::string operator[](CURLUPart part) const {
    char* text = nullptr;
    curl_url_get(handle_.get(), part, &text, CURLU_NO_DEFAULT_PORT);
    const CurlText owned(text, curl_free);
    return owned ? text : "";
  }

 private:
  std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> handle_{curl_url(), curl_url_cleanup};
};

std::string slashed(std::span<const std::string> parts) { return fmt::to_string(fmt::join(parts, "/")); }

// Returns whether `name` is safe as part of a host's name or of a request's path.
bool is_plain_name(std::string_view name) {
  return !name.empty() && name.front() != '.' && std::ranges::all_of(name, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  });
}

// Parses hf://ORG/MODEL[@REVISION], where a revision's own slashes are escaped but for those of a pull
// request.
StoreUrl hub_url(const std::string& url, std::span<const std::string> parts) {
  for (const char* kind : {"datasets", "spaces", "kernels", "buckets"}) {
    if (parts[0] == kind)
      throw invalid("{}: only the Hub's models can be read, not its {}", printable(url), kind);
  }
  if (parts[0] == "models" && parts.size() > 1) parts = parts.subspan(1);
  std::size_t count = parts.size() == 1 || parts[0].find('@') != std::string::npos ? 1 : 2;
  if (parts[count - 1].ends_with("@refs") && parts.size() >= count + 2) count += 2;
  const std::string name = slashed(parts.first(count));
  const std::size_t at = name.find('@');
  const std::string model = name.substr(0, at);
  const std::string revision = at == std::string::npos ? "main" : unescape(name.substr(at + 1));
  if (!std::ranges::all_of(split(model, '/'), is_plain_name) || !stays_inside(revision))
    throw invalid("{} is not of the form hf://ORG/MODEL or hf://ORG/MODEL@REVISION", printable(url));
  return {"hf", model, revision, "hf://" + name, "hf://" + slashed(parts)};
}

}  // namespace

std::string value_of(const Fields& fields, const std::string& name) {
  const auto found = fields.find(name);
  return found == fields.end() ? "" : found->second;
}

std::optional<StoreUrl> parse_store_url(const std::string& url) {
  const std::string start = url.substr(0, 5);
  if (start != "gs://" && start != "s3://" && start != "hf://") return std::nullopt;
  std::vector<std::string> parts = split(url.substr(start.size()), '/');
  std::erase_if(parts, [](const std::string& part) { return part.empty() || part == "."; });
  if (parts.empty()) throw invalid("{} names no {}", printable(url), start == "hf://" ? "model" : "bucket");
  if (!stays_inside(slashed(parts))) throw invalid("{}: a URL cannot have '..' in it", printable(url));
  if (start == "hf://") return hub_url(url, parts);
  if (!is_plain_name(parts[0])) throw invalid("a bucket's name has only letters, digits, '-', '_' and '.'");
  return StoreUrl{start.substr(0, 2), parts[0], {}, start + parts[0], start + slashed(parts)};
}

std::string origin_of(const std::string& url) {
  const HttpUrl parsed(url);
  const std::string scheme = parsed[CURLUPART_SCHEME];
  if (scheme != "http" && scheme != "https")
    throw invalid("the address of a service is no URL that begins with http:// or https://");
  const std::string port = parsed[CURLUPART_PORT];
  return fmt::format("{}://{}{}{}", scheme, parsed[CURLUPART_HOST], port.empty() ? "" : ":", port);
}

std::string host_of(const std::string& url) { return HttpUrl(url)[CURLUPART_HOST]; }

std::string followed(const std::string& url, const std::string& link) {
  HttpUrl target(url);
  return !link.empty() && target.go_to(link) ? target[CURLUPART_URL] : "";
}

std::string without_end_slashes(const std::string& url) {
  return url.substr(0, url.find_last_not_of('/') + 1);
}

std::string escape(std::string_view text) {
  if (text.empty()) return {};
  const CurlText escaped(curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free);
  if (!escaped) throw invalid("a name of {} is too long for a URL", format_bytes(std::ssize(text)));
  return escaped.get();
}

std::string escape_path(std::string_view path) {
  std::vector<std::string> parts = split(path, '/');
  std::ranges::transform(parts, parts.begin(), escape);
  return slashed(parts);
}

std::string unescape(std::string_view text) {
  if (text.empty()) return {};
  int length = 0;
  const CurlText plain(curl_easy_unescape(nullptr, text.data(), static_cast<int>(text.size()), &length),
                       curl_free);
  return {plain.get(), plain.get() + length};
}

std::string query_of(const Fields& fields) {
  std::string query;
  for (const auto& [name, value] : fields)
    query += fmt::format("{}{}={}", query.empty() ? "" : "&", name, escape(value));
  return query;
}

}  // namespace tensorferry::remote
