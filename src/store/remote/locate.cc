#include "store/remote/bucket.h"
#include "store/remote/hub.h"
#include "store/remote/remote_store.h"

namespace tensorferry::remote {

std::optional<Location> locate(const std::string& url) {
  const std::optional<StoreUrl> parsed = parse_store_url(url);
  if (!parsed) return std::nullopt;
  if (parsed->scheme == "hf") return Location{hub_store(*parsed), parsed->path};
  const auto bucket = parsed->scheme == "gs" ? gcs_bucket : s3_bucket;
  return Location{bucket_store(bucket(parsed->name)), parsed->path};
}

}  // namespace tensorferry::remote
