// Parses the services' responses into structs. A response that is not from the service throws Error, and one
// that may be complete the next time throws Setback.
#pragma once
#include "store/remote/bucket.h"

namespace tensorferry::remote {

// Parses an error response of any service. It leaves out the fields that may repeat the request, with its
// secrets.
[[nodiscard]] Refusal refusal_in(const HttpResponse& response);

// Returns the text of `field` in an answer whose root is the element `result`.
std::string s3_field(const HttpResponse& response, const char* result, const char* field);
// Parses the response to HEAD.
[[nodiscard]] Bucket::Object s3_object(const std::string& key, const HttpResponse& response);
[[nodiscard]] Bucket::Page s3_objects(const HttpResponse& response);

template <class Items>
struct S3Page {
  Items items;
  Fields next;  // what the query for the next page adds, if there is one
};
[[nodiscard]] S3Page<std::vector<Bucket::Upload>> s3_uploads(const HttpResponse& response);
[[nodiscard]] S3Page<Bucket::Parts> s3_parts(const HttpResponse& response);
// Returns the keys that DeleteObjects has removed.
[[nodiscard]] std::set<std::string> s3_deleted(const HttpResponse& response);

// Returns the status of each request in a batch, in their order.
[[nodiscard]] std::vector<int> gcs_batch_statuses(const HttpResponse& response);
[[nodiscard]] std::string gcs_field(const HttpResponse& response, const char* field);
[[nodiscard]] Bucket::Page gcs_objects(const HttpResponse& response);
[[nodiscard]] Bucket::Page gcs_folders(const HttpResponse& response);

// In the metadata of a composed or copied object, this key names the upload or the copy that made it.
inline constexpr const char* kGcsUploadKey = "tensorferry-upload";

struct GcsObject {
  Bucket::Object object;
  std::string upload;  // see kGcsUploadKey
};
[[nodiscard]] GcsObject gcs_object(const HttpResponse& response);

struct GcsLayout {
  bool is_hierarchical = false;  // its folders exist apart from its objects
  bool is_zonal = false;
};
[[nodiscard]] GcsLayout gcs_layout(const HttpResponse& response);

struct HubPage {
  struct File {
    std::string path;
    std::int64_t size;
    std::string blob;  // its name in the cache, which other commits may share; empty if unknown
  };

  std::vector<File> files;
  std::string next;  // the link to the next page, if there is one
};
[[nodiscard]] bool is_hash(const std::string& text);
[[nodiscard]] std::string hub_commit(const HttpResponse& response);
[[nodiscard]] HubPage hub_files(const HttpResponse& response);

}  // namespace tensorferry::remote
