// URLs as text: those that users give, and those of requests.
#pragma once
#include <map>
#include <optional>
#include <string>

namespace tensorferry::remote {

using Fields = std::map<std::string, std::string>;

// Returns an empty string if `name` is absent.
[[nodiscard]] std::string value_of(const Fields& fields, const std::string& name);

struct StoreUrl {
  std::string scheme;    // gs, s3 or hf
  std::string name;      // the bucket's name, or the model's repo id
  std::string revision;  // the model's revision
  std::string root;      // the URL of the bucket or the model
  std::string path;      // the full URL, in canonical form
};

// Returns nullopt if `url` has none of those schemes.
[[nodiscard]] std::optional<StoreUrl> parse_store_url(const std::string& url);

// Returns the scheme, host and port. The rest of a URL may hold a secret, so only this is ever shown.
[[nodiscard]] std::string origin_of(const std::string& url);
[[nodiscard]] std::string host_of(const std::string& url);
// Returns where `link` leads from `url`, or an empty string if it is malformed.
[[nodiscard]] std::string followed(const std::string& url, const std::string& link);
[[nodiscard]] std::string without_end_slashes(const std::string& url);

// Percent-encodes all but letters, digits and -._~
[[nodiscard]] std::string escape(std::string_view text);
[[nodiscard]] std::string escape_path(std::string_view path);  // keeps the slashes
[[nodiscard]] std::string unescape(std::string_view text);
// Returns name=value&..., escaped and sorted.
[[nodiscard]] std::string query_of(const Fields& fields);

}  // namespace tensorferry::remote
