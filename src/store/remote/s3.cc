// Amazon S3, and the services that speak its protocol.
#include <boost/algorithm/string/predicate.hpp>
#include <mutex>
#include <pugixml.hpp>
#include <sstream>

#include "core/error.h"
#include "core/text.h"
#include "kernel/checksum.h"
#include "store/remote/answers.h"
#include "store/remote/credential_formats.h"
#include "store/remote/settings.h"
#include "store/remote/signatures.h"

namespace tensorferry::remote {
namespace {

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

// Empty for Amazon's own.
std::string s3_endpoint(const AwsProfile& profile) {
  const std::string own = profile["s3.endpoint_url"];
  return without_end_slashes(
      setting({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}, own.empty() ? profile["endpoint_url"] : own));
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

  std::string download_url(const std::string& key) override { return url_of(key); }
  [[nodiscard]] std::string version_header() const override { return "etag"; }

  void put(const std::string& key, Bytes content) override {
    call("write", path_of(key), {"PUT", url_of(key), {}, content});
  }

  void copy(const std::string& from, const std::string& to) override {
    ask("copy", path_of(from), {"PUT", url_of(to), {{"x-amz-copy-source", "/" + name_ + url_of(from)}}},
        [](const HttpResponse& response) { return s3_field(response, "CopyObjectResult", "ETag"); });
  }

  void remove(const std::string& key) override {
    call("remove", path_of(key), {"DELETE", url_of(key)}, {404});
  }

  [[nodiscard]] std::int64_t most_parts() const override { return 10'000; }

  Upload start_upload(const std::string& key) override {
    return {key, ask("write", path_of(key), {"POST", url_of(key, {{"uploads", ""}})},
                     [](const HttpResponse& response) {
                       return s3_field(response, "InitiateMultipartUploadResult", "UploadId");
                     })};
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
    const std::string url =
        url_of(upload.key, {{"partNumber", std::to_string(number)}, {"uploadId", upload.id}});
    return {std::ssize(content),
            call("write", path_of(upload.key), {"PUT", url, {}, content}).header("etag")};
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

  void complete(const Upload& upload, const Parts& parts) override {
    pugi::xml_document document;
    pugi::xml_node list = document.append_child("CompleteMultipartUpload");
    list.append_attribute("xmlns") = "http://s3.amazonaws.com/doc/2006-03-01/";
    std::int64_t size = 0;
    for (const auto& [number, part] : parts) {
      pugi::xml_node entry = list.append_child("Part");
      entry.append_child("PartNumber").text() = number;
      entry.append_child("ETag").text() = part.tag.c_str();
      size += part.size;
    }
    std::ostringstream text;
    document.save(text, "", pugi::format_raw);
    const std::string body = text.str();
    const HttpRequest request{"POST",
                              url_of(upload.key, {{"uploadId", upload.id}}),
                              {{"content-type", "application/xml"}},
                              bytes_of(body)};
    int attempts = 0;
    persist("finish", path_of(upload.key), [&] {
      ++attempts;
      const HttpResponse response = open(request, {404})->take();
      // The upload is gone also if an attempt has worked whose answer was lost.
      if (response.ok()) {
        s3_field(response, "CompleteMultipartUploadResult", "ETag");
      } else if (attempts == 1 || stat(upload.key).value_or(Entry()).size != size) {
        throw Error(Error::Kind::kIo, "its upload has been dropped");
      }
    });
  }

  void abort(const Upload& upload) override {
    call("drop the upload of", path_of(upload.key), {"DELETE", url_of(upload.key, {{"uploadId", upload.id}})},
         {403, 404});
  }

 private:
  static std::string url_of(const std::string& key, const Fields& query = {}) {
    return fmt::format("/{}{}{}", escape_path(key), query.empty() ? "" : "?", query_of(query));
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

  // One turn for each thing that a refusal can teach: the region, the need for digests, and new keys.
  std::unique_ptr<Exchange> send(const HttpRequest& request) override {
    for (int turns_left = 3;; --turns_left) {
      const Credential keys = credentials_.get();
      const std::string region = current_region();
      HttpRequest whole = request;
      whole.url = address_in(region) + request.url;
      const bool has_digest = wants_digests_ && request.method == "PUT";
      if (has_digest) whole.headers["content-md5"] = base64_md5(request.body);
      if (!keys.secret.empty()) sign_for_s3(whole, keys, region, Clock::now());
      std::unique_ptr<Exchange> exchange = Service::send(whole);
      if (exchange->response().ok() || turns_left == 0) return exchange;
      const Refusal refusal = refusal_in(exchange->response());
      if (refusal.status <= 400 && is_host_label(refusal.region) && refusal.region != region) {
        const std::scoped_lock lock(mutex_);
        region_ = refusal.region;
      } else if (!has_digest && boost::icontains(refusal.words, "content-md5")) {
        wants_digests_ = true;
      } else if ((refusal.status != 403 && !boost::contains(refusal.code, "Token")) ||
                 !credentials_.renew(keys)) {
        return exchange;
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
  // Object Lock demands them. Elsewhere they are left out, as MD5 is slower than the network.
  std::atomic<bool> wants_digests_ = false;
  std::mutex mutex_;
  std::string region_;  // guarded by mutex_
  Credentials credentials_;
};

}  // namespace

std::shared_ptr<Bucket> s3_bucket(const std::string& name) {
  return std::make_shared<S3>(name, chosen_aws_profile());
}

}  // namespace tensorferry::remote
