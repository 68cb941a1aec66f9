// Amazon S3, and the services that speak its protocol.
#include <boost/algorithm/string/predicate.hpp>
#include <mutex>
#include <pugixml.hpp>
#include <sstream>

#include "core/error.h"
#include "core/parallel.h"
#include "core/text.h"
#include "kernel/checksum.h"
#include "store/remote/answers.h"
#include "store/remote/at_exit.h"
#include "store/remote/credential_formats.h"
#include "store/remote/download.h"
#include "store/remote/settings.h"
#include "store/remote/signatures.h"

namespace tensorferry::remote {
namespace {

constexpr const char* kCrcHeader = "x-amz-checksum-crc32c";
constexpr const char* kAlgorithmHeader = "x-amz-checksum-algorithm";
constexpr const char* kCrcAlgorithm = "CRC32C";
constexpr std::int64_t kCopiedPartBytes = 64 * kMiB;
constexpr int kCopiesInFlight = 8;

bool is_host_label(const std::string& name) {
  return !name.empty() &&
         name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string::npos;
}

std::string s3_region(const AwsProfile& profile) {
  const std::string region = setting({"AWS_REGION", "AWS_DEFAULT_REGION"}, profile["region"]);
  if (region.find_first_of("/:@?#\\") != std::string::npos)
    throw invalid("'{}' is no AWS region", printable(region));
  return region.empty() ? "us-east-1" : region;
}

// Returns the configured endpoint, or an empty string for Amazon's own.
std::string s3_endpoint(const AwsProfile& profile) {
  const std::string own = profile["s3.endpoint_url"];
  return without_end_slashes(
      setting({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}, own.empty() ? profile["endpoint_url"] : own));
}

// "Not implemented" need not name the header. The CRC is suspected before a precondition, as it has a
// substitute.
bool is_about_crc(const Refusal& refusal) {
  return refusal.status == 501 || boost::icontains(refusal.words, "checksum");
}

// The answer to HEAD has no body, and so no code.
bool is_about_keys(const Refusal& refusal, const HttpRequest& request) {
  return refusal.status == 403 || boost::contains(refusal.code, "Token") ||
         (refusal.status == 400 && request.method == "HEAD");
}

pugi::xml_node add_root(pugi::xml_document& document, const char* name) {
  pugi::xml_node root = document.append_child(name);
  root.append_attribute("xmlns") = "http://s3.amazonaws.com/doc/2006-03-01/";
  return root;
}

std::string text_of(const pugi::xml_document& document) {
  std::ostringstream text;
  document.save(text, "", pugi::format_raw);
  return text.str();
}

// XML cannot hold most control characters, and a parser changes the others.
bool fits_xml(const std::string& key) {
  return std::ranges::none_of(key, [](unsigned char c) { return c < ' '; });
}

// The URL of a request is relative to the bucket until send(), since an answer may tell another region.
class S3 final : public Bucket {
 public:
  S3(const std::string& name, const AwsProfile& profile)
      : Bucket("s3://" + name, {setting({"AWS_CA_BUNDLE"}, profile["ca_bundle"])}),
        name_(name),
        endpoint_(s3_endpoint(profile)),
        style_(profile["s3.addressing_style"]),
        region_(s3_region(profile)),
        credentials_(aws_credentials(profile, region_)) {}

  Page list_page(const std::string& prefix, bool deep, const std::string& token) override {
    Fields query{{"list-type", "2"}, {"encoding-type", "url"}, {"prefix", prefix}};
    if (!deep) query["delimiter"] = "/";
    if (!token.empty()) query["continuation-token"] = token;
    return ask("list", path_of(prefix), {.url = url_of("", query)}, s3_objects);
  }

  // CopyObject ends at 5 GiB, and MinIO ignores its preconditions. An upload of copied parts has neither
  // fault.
  void copy(const Object& from, const std::string& to, const Approval& approve) override {
    if (from.size == 0) return put(to, {}, approve);
    const Upload upload = start_upload(to);
    AtExit abort_upload([&] { abort(upload); });
    const std::int64_t step = std::max(kCopiedPartBytes, ceil_div(from.size, most_parts()));
    std::vector<Part> copied(ceil_div(from.size, step));
    parallel_for(copied.size(), kCopiesInFlight, [&](std::size_t i) {
      const std::int64_t start = i * step;
      copied[i] = copy_part(from, start, std::min(step, from.size - start), upload, i + 1);
    });
    Parts parts;
    for (Part& part : copied) parts.emplace(std::ssize(parts) + 1, std::move(part));
    complete(upload, parts, approve);
    abort_upload.dismiss();
  }

  [[nodiscard]] std::int64_t most_parts() const override { return 10'000; }

  [[nodiscard]] bool needs_equal_parts() const override {
    return boost::contains(endpoint_, ".r2.cloudflarestorage.com");
  }

  Upload start_upload(const std::string& key) override { return start_upload_with(key, {}); }

  Upload start_private_upload(const std::string& key) override {
    std::optional<Upload> upload;
    try {
      if (knows_crc_) upload = start_upload_with(key, {{kAlgorithmHeader, kCrcAlgorithm}});
    } catch (const Refused& refused) {
      if (refused.status != 400 && refused.status != 501) throw;
    }
    if (!upload) upload = start_upload(key);
    upload->is_private = true;
    return *upload;
  }

  std::vector<Upload> uploads(const std::string& key, bool needed) override {
    // This takes a permission of its own, which plain writing does without.
    const auto parse = [&](const HttpResponse& response) -> S3Page<std::vector<Upload>> {
      if (response.status == 404 || (!needed && !boost::contains(response.body, "<UploadId>"))) return {};
      if (response.ok()) return s3_uploads(response);
      throw advise(Error(Error::Kind::kIo, refusal_in(response).message()),
                   "--resume and --ray need that to add to a safetensors file.",
                   "allow s3:ListBucketMultipartUploads and s3:ListMultipartUploadParts, or do without them");
    };
    std::vector<Upload> uploads;
    Pages pages(path_of(key));
    for (Fields query; pages.goes_on(query_of(query));) {
      query.insert({{"uploads", ""}, {"prefix", key}});
      const auto page =
          ask("list the uploads of", path_of(key), {.url = url_of("", query)}, parse, {403, 404, 501});
      for (const Upload& upload : page.items) {
        if (is_below(upload.key + "/", key.empty() ? "" : key + "/") && !upload.id.empty())
          uploads.push_back(upload);
      }
      query = page.next;
    }
    return uploads;
  }

  Part put_part(const Upload& upload, std::int64_t number, Bytes content) override {
    HttpRequest request{"PUT", part_url(upload, number), {}, content};
    const std::string crc = upload.takes_crcs ? base64_crc32c(content) : "";
    if (upload.takes_crcs) request.headers[kCrcHeader] = crc;
    return {std::ssize(content), call("write", path_of(upload.key), request).header("etag"), crc};
  }

  Parts parts(const Upload& upload) override {
    Parts parts;
    Pages pages(path_of(upload.key));
    for (Fields query; pages.goes_on(query_of(query));) {
      query["uploadId"] = upload.id;
      auto page = ask("list the parts of", path_of(upload.key), {.url = url_of(upload.key, query)}, s3_parts);
      parts.merge(page.items);
      query = page.next;
    }
    return parts;
  }

  void complete(const Upload& upload, const Parts& parts, const Approval& approve) override {
    pugi::xml_document document;
    pugi::xml_node list = add_root(document, "CompleteMultipartUpload");
    std::vector<std::string> etags;
    for (const auto& [number, part] : parts) {
      pugi::xml_node entry = list.append_child("Part");
      entry.append_child("PartNumber").text() = number;
      entry.append_child("ETag").text() = part.tag.c_str();
      if (!part.crc32c.empty()) entry.append_child("ChecksumCRC32C").text() = part.crc32c.c_str();
      etags.push_back(bare_tag(part.tag));
    }
    const std::string body = text_of(document);
    const HttpRequest request{"POST",
                              url_of(upload.key, {{"uploadId", upload.id}}),
                              {{"content-type", "application/xml"}},
                              bytes_of(body)};
    const auto check = [](const HttpResponse& response) {
      s3_field(response, "CompleteMultipartUploadResult", "ETag");
    };
    const auto is_ours = [&](const Object& found) { return found.tag == multipart_etag(etags); };
    const auto write = [&](const Precondition& precondition) {
      try {
        return change("finish", upload.key, request, precondition, check);
      } catch (const Refused& refused) {
        if (refused.status != 404) throw;
      }
      // The upload is also gone if an attempt has worked whose response was lost.
      const std::optional<Object> found = find(upload.key);
      if (!found || !is_ours(*found)) throw upload_dropped(upload);
      return Outcome::kDone;
    };
    write_approved(upload.key, approve, write, is_ours);
  }

  void abort(const Upload& upload) override {
    call("drop the upload of", path_of(upload.key), {"DELETE", url_of(upload.key, {{"uploadId", upload.id}})},
         {403, 404});
  }

 private:
  static std::string url_of(const std::string& key, const Fields& query = {}) {
    return fmt::format("/{}{}{}", escape_path(key), query.empty() ? "" : "?", query_of(query));
  }

  static std::string part_url(const Upload& upload, std::int64_t number) {
    return url_of(upload.key, {{"partNumber", std::to_string(number)}, {"uploadId", upload.id}});
  }

  // A server that is going to verify the parts' CRCs sends the name of the algorithm back.
  Upload start_upload_with(const std::string& key, const Fields& headers) {
    return ask("write", path_of(key), {"POST", url_of(key, {{"uploads", ""}}), headers},
               [&](const HttpResponse& response) {
                 return Upload{
                     .key = key,
                     .id = s3_field(response, "InitiateMultipartUploadResult", "UploadId"),
                     .takes_crcs = !headers.empty() && response.header(kAlgorithmHeader) == kCrcAlgorithm};
               });
  }

  std::string object_url(const std::string& key) override { return url_of(key); }
  std::string download_url(const std::string& key) override { return url_of(key); }
  [[nodiscard]] std::string version_header() const override { return "etag"; }

  std::optional<Object> head(const std::string& key) override {
    const HttpResponse response = open({"HEAD", url_of(key)}, {404})->take();
    if (!response.ok()) return std::nullopt;
    return s3_object(key, response);
  }

  void add_precondition(HttpRequest& request, const std::string& tag) const override {
    request.headers[tag.empty() ? "if-none-match" : "if-match"] = tag.empty() ? "*" : '"' + tag + '"';
  }

  // MinIO, for one, ignores If-Match there.
  [[nodiscard]] bool has_conditional_delete() const override { return endpoint_.empty(); }

  [[nodiscard]] std::size_t most_in_batch() const override { return 1000; }

  std::vector<Object> remove_batch(std::span<const Object> objects) override {
    pugi::xml_document document;
    pugi::xml_node list = add_root(document, "Delete");
    for (const Object& object : objects) {
      if (!fits_xml(object.key)) continue;
      pugi::xml_node entry = list.append_child("Object");
      entry.append_child("Key").text() = object.key.c_str();
      if (!object.tag.empty()) entry.append_child("ETag").text() = ('"' + object.tag + '"').c_str();
    }
    const std::string body = text_of(document);
    const HttpRequest request{
        .method = "POST",
        .url = url_of("", {{"delete", ""}}),
        .headers = {{"content-type", "application/xml"}, {"content-md5", base64_md5(bytes_of(body))}},
        .body = bytes_of(body),
        .may_race = false};
    const std::set<std::string> deleted = s3_deleted(open(request)->take());
    std::vector<Object> left(objects.begin(), objects.end());
    std::erase_if(left, [&](const Object& object) { return deleted.contains(object.key); });
    return left;
  }

  Outcome put_if(const std::string& key, Bytes content, Precondition precondition) override {
    return change("write", key, {"PUT", url_of(key), {{kCrcHeader, base64_crc32c(content)}}, content},
                  precondition, [&](const HttpResponse& response) {
                    // A server that has verified the CRC sends it back.
                    if (response.header(kCrcHeader).empty()) knows_crc_ = false;
                  });
  }

  Part copy_part(const Object& from, std::int64_t start, std::int64_t size, const Upload& upload,
                 std::int64_t number) {
    HttpRequest request{
        "PUT", part_url(upload, number), {{"x-amz-copy-source", "/" + name_ + url_of(from.key)}}};
    if (!from.tag.empty()) request.headers["x-amz-copy-source-if-match"] = '"' + from.tag + '"';
    if (size < from.size)
      request.headers["x-amz-copy-source-range"] = fmt::format("bytes={}-{}", start, start + size - 1);
    return {size, ask("copy", path_of(from.key), request, [](const HttpResponse& response) {
              return s3_field(response, "CopyPartResult", "ETag");
            })};
  }

  // A whole object and a part of a private upload come with their CRC-32C, which costs next to nothing. Other
  // parts cannot, since Amazon then wants the parts numbered without gaps. They get the SHA-256 that every
  // server verifies with the signature.
  void add_digests(HttpRequest& request) const {
    if (!knows_crc_) request.headers.erase(kCrcHeader);
    if (!request.headers.contains(kCrcHeader))
      request.headers["x-amz-content-sha256"] = hex_sha256(request.body);
    if (wants_md5_) request.headers["content-md5"] = base64_md5(request.body);
  }

  // No certificate covers a host name with further dots in it.
  [[nodiscard]] std::string address_in(const std::string& region) const {
    std::string url = endpoint_.empty() ? "https://" + aws_host("s3", region) : endpoint_;
    const bool is_in_host =
        is_host_label(name_) && (endpoint_.empty() ? style_ != "path" : style_ == "virtual");
    return is_in_host ? url.insert(origin_of(url).find("://") + 3, name_ + ".") : url + "/" + name_;
  }

  std::string current_region() {
    const std::scoped_lock lock(mutex_);
    return region_;
  }

  // Tries again for each thing that a refusal can teach: the region, two facts about digests, and new keys.
  std::unique_ptr<HttpCall> send(const HttpRequest& request) override {
    for (int turns_left = 4;; --turns_left) {
      const Credential keys = credentials_.get();
      const std::string region = current_region();
      HttpRequest whole = request;
      whole.url = address_in(region) + request.url;
      if (request.method == "PUT") add_digests(whole);
      if (!keys.secret.empty()) sign_for_s3(whole, keys, region, Clock::now());
      std::unique_ptr<HttpCall> call = Service::send(whole);
      if (call->response().ok() || turns_left == 0) return call;
      const Refusal refusal = refusal_in(call->response());
      if (refusal.may_pass) return call;
      if (refusal.status <= 400 && is_host_label(refusal.region) && refusal.region != region) {
        const std::scoped_lock lock(mutex_);
        region_ = refusal.region;
      } else if (!whole.headers.contains("content-md5") && boost::icontains(refusal.words, "content-md5")) {
        wants_md5_ = true;
      } else if (whole.headers.contains(kCrcHeader) && is_about_crc(refusal)) {
        knows_crc_ = false;
      } else if (!is_about_keys(refusal, whole) || !credentials_.renew(keys)) {
        return call;
      }
    }
  }

  Error explain(const Error& error, const Refusal& refusal) override {
    if (refusal.code == "RequestTimeTooSkewed") return advise(error, "this machine's clock is wrong.");
    // A region that has to be opted into does not tell its name.
    if (refusal.status == 301 || refusal.code == "IllegalLocationConstraintException")
      return advise(error, "the bucket is in another region.", "set AWS_REGION to the bucket's");
    if (!refusal.is_about_access()) return error;
    return credentials_.explain(error, "AWS",
                                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE");
  }

  std::string name_;
  std::string endpoint_;
  std::string style_;
  std::atomic<bool> knows_crc_ = true;
  // Object Lock demands Content-MD5 of parts. Elsewhere it is left out, as MD5 is slower than the network.
  std::atomic<bool> wants_md5_ = false;
  std::mutex mutex_;
  std::string region_;  // guarded by mutex_
  Credentials credentials_;
};

}  // namespace

std::shared_ptr<Bucket> s3_bucket(const std::string& name) {
  return std::make_shared<S3>(name, chosen_aws_profile());
}

}  // namespace tensorferry::remote
