#include <fmt/format.h>

#include <algorithm>

#include "store/remote/bucket.h"
#include "store/remote/hub.h"
#include "store/remote/remote_store.h"

namespace tensorferry::remote {
namespace {

// It becomes part of a host's name or of a request's path.
bool is_plain_name(std::string_view name) {
  return !name.empty() && name.front() != '.' && std::ranges::all_of(name, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  });
}

// hf://ORG/MODEL[@REVISION], where a revision's own slashes are escaped but for those of a pull request.
std::shared_ptr<Store> hub_store_for(const std::string& url, std::span<const std::string> parts) {
  std::size_t count = parts.size() == 1 || parts[0].find('@') != std::string::npos ? 1 : 2;
  if (parts[count - 1].ends_with("@refs") && parts.size() >= count + 2) count += 2;
  const std::string name = fmt::to_string(fmt::join(parts.first(count), "/"));
  const std::size_t at = name.find('@');
  const std::string model = name.substr(0, at);
  const std::string revision = at == std::string::npos ? "main" : unescape(name.substr(at + 1));
  if (!std::ranges::all_of(split(model, '/'), is_plain_name) || !stays_inside(revision))
    throw invalid("{} is not of the form hf://ORG/MODEL or hf://ORG/MODEL@REVISION", printable(url));
  return hub_store("hf://" + name, model, revision);
}

}  // namespace

std::optional<Location> locate(const std::string& url) {
  const std::string scheme = url.substr(0, 5);
  if (scheme != "gs://" && scheme != "s3://" && scheme != "hf://") return std::nullopt;
  std::vector<std::string> parts = split(url.substr(scheme.size()), '/');
  std::erase_if(parts, [](const std::string& part) { return part.empty() || part == "."; });
  const std::string rest = fmt::to_string(fmt::join(parts, "/"));
  if (parts.empty()) throw invalid("{} names no {}", printable(url), scheme == "hf://" ? "model" : "bucket");
  if (!stays_inside(rest)) throw invalid("{}: a URL cannot have '..' in it", printable(url));
  if (scheme == "hf://") return Location{hub_store_for(url, parts), scheme + rest};
  if (!is_plain_name(parts[0])) throw invalid("a bucket's name has only letters, digits, '-', '_' and '.'");
  return Location{bucket_store(scheme == "gs://" ? gcs_bucket(parts[0]) : s3_bucket(parts[0])),
                  scheme + rest};
}

}  // namespace tensorferry::remote
