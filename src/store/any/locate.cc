#include "store/any/locate.h"

#include "core/error.h"
#include "core/text.h"
#include "store/local_store.h"
#include "store/remote/bucket.h"
#include "store/remote/remote_store.h"

namespace tensorferry {

Location locate(const std::string& url) {
  if (url.empty()) throw invalid("a path is empty");
  if (const std::optional<remote::StoreUrl> far = remote::parse_store_url(url)) {
    if (far->scheme == "hf") return {remote::hub_store(*far), far->path};
    const auto bucket = far->scheme == "gs" ? remote::gcs_bucket : remote::s3_bucket;
    return {remote::bucket_store(bucket(far->name)), far->path};
  }
  if (const std::size_t end = url.find("://"); end != std::string::npos && end < url.find('/')) {
    throw advise(invalid("{}: {}:// is not supported", printable(url), printable(url.substr(0, end))), {},
                 "give a path on this machine, or one that begins with gs://, s3:// or hf://");
  }
  if (url.starts_with("gs:/") || url.starts_with("s3:/") || url.starts_with("hf:/")) {
    throw advise(invalid("{} has one slash where a URL has two", printable(url)),
                 "pathlib.Path folds them into one.", "pass the URL as a string");
  }
  return {local_store(), url.substr(0, std::max<std::size_t>(url.find_last_not_of('/') + 1, 1))};
}

std::string url_at_commit(const std::string& url, const std::string& commit) {
  const std::optional<remote::StoreUrl> far = remote::parse_store_url(url);
  if (!far || far->scheme != "hf") return url;
  return fmt::format("hf://{}@{}{}", far->name, commit, far->path.substr(far->root.size()));
}

std::string pinned_url(const Location& where) {
  // A tree in memory has no store.
  return where.store ? url_at_commit(where.path, where.store->commit_id()) : where.path;
}

}  // namespace tensorferry
