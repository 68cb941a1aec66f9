#include "store/remote/answers.h"

#include <algorithm>
#include <array>
#include <boost/algorithm/string/erase.hpp>

#include "core/error.h"
#include "store/remote/documents.h"
#include "store/remote/download.h"

namespace tensorferry::remote {
namespace {

constexpr std::size_t kMostWordsShown = 400;
// With these error codes S3 and STS throttle, some under a status of 400 or 403.
constexpr std::array kThrottlingCodes{"Throttling",
                                      "ThrottlingException",
                                      "ThrottledException",
                                      "RequestThrottled",
                                      "RequestThrottledException",
                                      "KMS.ThrottlingException",
                                      "TooManyRequestsException",
                                      "RequestLimitExceeded",
                                      "BandwidthLimitExceeded",
                                      "SlowDown"};
// These error codes of S3, STS and OAuth are transient, although they come with a status of 400, 403 or 409.
constexpr std::array kPassingCodes{
    // The service has a fault.
    "IDPCommunicationError", "internal_failure", "server_error", "temporarily_unavailable",
    // Another request for the same object was under way.
    "OperationAborted", "PriorRequestNotComplete", "ConditionalRequestConflict",
    // The body did not arrive as it was sent.
    "RequestTimeout", "RequestTimeoutException", "IncompleteBody", "BadDigest", "XAmzContentChecksumMismatch",
    "XAmzContentSHA256Mismatch"};

Error foreign_answer(std::string_view service) { return io_error("the answer is not that of {}", service); }

std::int64_t required_size(const std::optional<std::int64_t>& size, std::string_view service) {
  if (!size || *size > kMaxTensorBytes) throw foreign_answer(service);
  return *size;
}

// Returns how long the server asks us to wait. The Hub says so in a header such as: RateLimit: "api";r=0;t=55
std::chrono::seconds pause_asked(const HttpResponse& response) {
  std::optional<std::int64_t> count = parse_index(response.header("retry-after"));
  for (const std::string& field : split(boost::erase_all_copy(response.header("ratelimit"), " "), ';')) {
    if (!count && response.status == 429 && field.starts_with("t=")) count = parse_index(field.substr(2));
  }
  return std::chrono::seconds(count.value_or(0));
}

class S3Result {
 public:
  // A slow request gets its 200 at once, and may then fail or break off all the same.
  S3Result(const HttpResponse& response, std::string_view name) : document_(xml_in(response.body)) {
    if (root_.name() == name) return;
    if (element_in(document_, "Error")) {
      const Refusal refusal = refusal_in(response);
      throw Setback(refusal.message(), refusal.pause, refusal.is_throttling);
    }
    const bool is_begun = response.body.find("<?xml") != std::string::npos ||
                          response.body.find_first_not_of(" \r\n") == std::string::npos;
    if (root_.empty() && is_begun) throw Setback("the answer is cut short");
    throw foreign_answer(kService);
  }

  [[nodiscard]] std::string operator[](const char* name) const { return root_.child_value(name); }
  [[nodiscard]] auto each(const char* name) const { return root_.children(name); }

  // Returns the field that leads to the next page, or an empty string on the last page.
  [[nodiscard]] std::string next(const char* name) const {
    if ((*this)["IsTruncated"] != "true") return {};
    if ((*this)[name].empty()) throw Error(Error::Kind::kIo, "the list is cut short, with no way to go on");
    return (*this)[name];
  }

  [[nodiscard]] std::string key_in(const pugi::xml_node& node, const char* name) const {
    std::string key = node.child_value(name);
    if (!is_escaped_) return key;
    std::ranges::replace(key, '+', ' ');
    return unescape(key);
  }

  [[nodiscard]] static std::int64_t count_in(const pugi::xml_node& node, const char* name) {
    return required_size(parse_index(node.child_value(name)), kService);
  }

 private:
  static constexpr const char* kService = "an S3 server";

  pugi::xml_document document_;
  pugi::xml_node root_ = document_.document_element();
  bool is_escaped_ = (*this)["EncodingType"] == "url";
};

Json gcs_result(const HttpResponse& response) {
  Json result = json_in(response.body);
  if (!result.is_object()) throw foreign_answer("Cloud Storage");
  return result;
}

Bucket::Object gcs_object_in(const Json& object) {
  const std::optional<std::int64_t> generation = count_at(object, "generation");
  return {text_at(object, "name"), required_size(count_at(object, "size"), "Cloud Storage"),
          generation ? std::to_string(*generation) : ""};
}

// Returns the next page's URL from a header such as: <https://...>; rel="next"
std::string next_link(const std::string& links) {
  const std::size_t next = std::min(links.find("rel=\"next\""), links.find("rel=next"));
  const std::size_t start = links.rfind('<', next) + 1;
  return next == std::string::npos ? "" : links.substr(start, links.find('>', start) - start);
}

}  // namespace

Refusal refusal_in(const HttpResponse& response) {
  const pugi::xml_document xml = xml_in(response.body);
  const pugi::xml_node aws = element_in(xml, "Error");
  const Json json = json_in(response.body);
  const auto first_of = [](std::initializer_list<std::string> texts) {
    const auto* found = std::ranges::find_if_not(texts, &std::string::empty);
    return found == texts.end() ? "" : found->substr(0, kMostWordsShown);
  };
  const int status = response.status;
  const std::string code = first_of({aws.child_value("Code"), text_at(json, "error")});
  const bool is_throttling = status == 429 || std::ranges::count(kThrottlingCodes, code) > 0;
  return {
      .status = status,
      .code = code,
      .words = first_of({response.header("x-error-message"), aws.child_value("Message"),
                         text_at(json, "error_description"), text_at(field_at(json, "error"), "message")}),
      .region = first_of({response.header("x-amz-bucket-region"), aws.child_value("Region")}),
      .may_pass = status == 408 || is_throttling || (status >= 500 && status != 501 && status != 505) ||
                  std::ranges::count(kPassingCodes, code) > 0,
      .is_throttling = is_throttling,
      .pause = pause_asked(response)};
}

std::string s3_field(const HttpResponse& response, const char* result, const char* field) {
  return S3Result(response, result)[field];
}

Bucket::Object s3_object(const std::string& key, const HttpResponse& response) {
  return {key, required_size(parse_index(response.header("content-length")), "an S3 server"),
          bare_tag(response.header("etag"))};
}

Bucket::Page s3_objects(const HttpResponse& response) {
  const S3Result result(response, "ListBucketResult");
  Bucket::Page page{.next = result.next("NextContinuationToken")};
  for (const pugi::xml_node& object : result.each("Contents")) {
    page.objects.push_back({result.key_in(object, "Key"), S3Result::count_in(object, "Size"),
                            bare_tag(object.child_value("ETag"))});
  }
  for (const pugi::xml_node& folder : result.each("CommonPrefixes"))
    page.objects.push_back({result.key_in(folder, "Prefix")});
  return page;
}

S3Page<std::vector<Bucket::Upload>> s3_uploads(const HttpResponse& response) {
  const S3Result result(response, "ListMultipartUploadsResult");
  S3Page<std::vector<Bucket::Upload>> page;
  for (const pugi::xml_node& upload : result.each("Upload"))
    page.items.push_back(
        {result.key_in(upload, "Key"), upload.child_value("UploadId"), upload.child_value("Initiated")});
  if (!result.next("NextUploadIdMarker").empty())
    page.next = {{"key-marker", result["NextKeyMarker"]}, {"upload-id-marker", result["NextUploadIdMarker"]}};
  return page;
}

S3Page<Bucket::Parts> s3_parts(const HttpResponse& response) {
  const S3Result result(response, "ListPartsResult");
  S3Page<Bucket::Parts> page;
  for (const pugi::xml_node& part : result.each("Part"))
    page.items[S3Result::count_in(part, "PartNumber")] = {S3Result::count_in(part, "Size"),
                                                          part.child_value("ETag")};
  if (const std::string marker = result.next("NextPartNumberMarker"); !marker.empty())
    page.next["part-number-marker"] = marker;
  return page;
}

std::set<std::string> s3_deleted(const HttpResponse& response) {
  const S3Result result(response, "DeleteResult");
  std::set<std::string> keys;
  for (const pugi::xml_node& object : result.each("Deleted")) keys.insert(object.child_value("Key"));
  return keys;
}

// Each part holds one HTTP response. No line of a header or of a JSON body begins like a status line.
std::vector<int> gcs_batch_statuses(const HttpResponse& response) {
  std::vector<int> statuses;
  for (const std::string& line : split(response.body, '\n')) {
    if (!line.starts_with("HTTP/")) continue;
    HttpResponse inner;
    inner.add_line(line);
    statuses.push_back(inner.status);
  }
  return statuses;
}

std::string gcs_field(const HttpResponse& response, const char* field) {
  return text_at(gcs_result(response), field);
}

Bucket::Page gcs_objects(const HttpResponse& response) {
  const Json result = gcs_result(response);
  Bucket::Page page{.next = text_at(result, "nextPageToken")};
  for (const Json& object : field_at(result, "items")) page.objects.push_back(gcs_object_in(object));
  for (const Json& folder : field_at(result, "prefixes")) {
    if (folder.is_string()) page.objects.push_back({folder.get<std::string>()});
  }
  return page;
}

GcsObject gcs_object(const HttpResponse& response) {
  const Json result = gcs_result(response);
  return {gcs_object_in(result), text_at(field_at(result, "metadata"), kGcsUploadKey)};
}

Bucket::Page gcs_folders(const HttpResponse& response) {
  const Json result = gcs_result(response);
  Bucket::Page page{.next = text_at(result, "nextPageToken")};
  for (const Json& folder : field_at(result, "items")) page.objects.push_back({text_at(folder, "name")});
  return page;
}

GcsLayout gcs_layout(const HttpResponse& response) {
  const Json result = gcs_result(response);
  return {.is_hierarchical = field_at(field_at(result, "hierarchicalNamespace"), "enabled") == true,
          .is_zonal = text_at(result, "locationType") == "zone"};
}

bool is_hash(const std::string& text) {
  return text.size() >= 40 && text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

std::string hub_commit(const HttpResponse& response) {
  std::string id = text_at(json_in(response.body), "sha");
  if (!is_hash(id)) throw foreign_answer("the Hub");
  return id;
}

HubPage hub_files(const HttpResponse& response) {
  const Json entries = json_in(response.body);
  if (!entries.is_array()) throw foreign_answer("the Hub");
  HubPage page{.next = next_link(response.header("link"))};
  for (const Json& entry : entries) {
    if (text_at(entry, "type") != "file") continue;
    const Json& large = field_at(entry, "lfs");
    const std::string blob = text_at(large.is_object() ? large : entry, "oid");
    page.files.push_back({text_at(entry, "path"), required_size(count_at(entry, "size"), "the Hub"),
                          is_hash(blob) ? blob : ""});
  }
  return page;
}

}  // namespace tensorferry::remote
