// Amazon S3, and the services that speak its protocol.
#include <algorithm>
#include <pugixml.hpp>
#include <sstream>

#include "core/error.h"
#include "core/text.h"
#include "kernel/checksum.h"
#include "store/remote/bucket.h"
#include "store/remote/download.h"
#include "store/remote/s3_signature.h"
#include "store/remote/settings.h"

namespace tensorferry::remote {
namespace {

// The root element of an answer. What is absent reads as empty.
class Xml {
 public:
  explicit Xml(const std::string& text) {
    // S3 sends blanks to keep a slow request alive.
    const std::size_t start = std::min(text.find('<'), text.size());
    if (!document_.load_buffer(text.data() + start, text.size() - start)) document_.reset();
  }

  [[nodiscard]] bool is(std::string_view name) const { return document_.document_element().name() == name; }
  [[nodiscard]] std::string operator[](const char* name) const {
    return document_.document_element().child_value(name);
  }
  [[nodiscard]] auto each(const char* name) const { return document_.document_element().children(name); }
  [[nodiscard]] bool is_truncated() const { return (*this)["IsTruncated"] == "true"; }

  [[nodiscard]] std::string key_in(const pugi::xml_node& node, const char* name) const {
    std::string key = node.child_value(name);
    if ((*this)["EncodingType"] != "url") return key;
    std::ranges::replace(key, '+', ' ');
    return unescape(key);
  }

 private:
  pugi::xml_document document_;
};

bool is_host_label(const std::string& name) {
  return !name.empty() &&
         name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string::npos;
}

std::string configured_region() {
  const std::string region = setting({"AWS_REGION", "AWS_DEFAULT_REGION"}, aws_profile_setting("region"));
  return region.empty() ? "us-east-1" : region;
}

std::string configured_endpoint() {
  std::string url =
      setting({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}, aws_profile_setting("s3.endpoint_url"));
  if (url.empty()) url = aws_profile_setting("endpoint_url");
  return url.substr(0, url.find_last_not_of('/') + 1);
}

// The URL of a request is relative to the bucket until send(), since an answer may tell another region.
class S3 final : public Bucket {
 public:
  explicit S3(const std::string& name)
      : Bucket("s3://" + name, {setting({"AWS_CA_BUNDLE"}, aws_profile_setting("ca_bundle"))}), name_(name) {}

  Page list_page(const std::string& prefix, bool deep, const std::string& token) override {
    Fields query{{"list-type", "2"}, {"encoding-type", "url"}, {"prefix", prefix}};
    if (!deep) query["delimiter"] = "/";
    if (!token.empty()) query["continuation-token"] = token;
    const Xml result = ask("list", prefix, {.url = url_of("", query)}, "ListBucketResult");
    Page page{.next = result.is_truncated() ? result["NextContinuationToken"] : ""};
    if (result.is_truncated() && page.next.empty())
      throw invalid("the listing of {} is cut short, with no way to go on", printable(path_of(prefix)));
    for (const pugi::xml_node& object : result.each("Contents")) {
      page.objects.push_back({result.key_in(object, "Key"),
                              parse_index(object.child_value("Size")).value_or(0),
                              version_of(object.child_value("ETag"))});
    }
    for (const pugi::xml_node& folder : result.each("CommonPrefixes"))
      page.objects.push_back({result.key_in(folder, "Prefix")});
    return page;
  }

  std::string download_url(const std::string& key) override { return url_of(key); }
  [[nodiscard]] std::string version_header() const override { return "etag"; }

  void put(const std::string& key, Bytes content) override {
    call("write", path_of(key), {"PUT", url_of(key), {}, content});
  }

  void copy(const std::string& from, const std::string& to) override {
    std::ignore = ask("copy", from, {"PUT", url_of(to), {{"x-amz-copy-source", "/" + name_ + url_of(from)}}},
                      "CopyObjectResult");
  }

  void remove(const std::string& key) override {
    call("remove", path_of(key), {"DELETE", url_of(key)}, {404});
  }

  [[nodiscard]] std::int64_t most_parts() const override { return 10'000; }

  Upload start_upload(const std::string& key) override {
    return {key, ask("write", key, {"POST", url_of(key, {{"uploads", ""}})},
                     "InitiateMultipartUploadResult")["UploadId"]};
  }

  std::vector<Upload> uploads(const std::string& key, bool needed) override {
    std::vector<Upload> uploads;
    for (Fields query{{"uploads", ""}, {"prefix", key}};;) {
      // This takes a permission of its own, which plain writing does without.
      const Response response =
          call("list the uploads of", path_of(key), {.url = url_of("", query)}, {403, 404, 501});
      if (needed && (response.status == 403 || response.status == 501)) {
        throw advise(
            Error(Error::Kind::kIo, fmt::format("cannot list the uploads of {}: the server answers {}",
                                                printable(path_of(key)), response.status)),
            "--resume and --ray need that to add to a safetensors file.",
            "allow s3:ListBucketMultipartUploads and s3:ListMultipartUploadParts, or do without them");
      }
      const Xml result(response.body);
      for (const pugi::xml_node& upload : result.each("Upload")) {
        const std::string own = upload.child_value("Key");
        if (key.empty() || (own + "/").starts_with(key + "/"))
          uploads.push_back({own, upload.child_value("UploadId")});
      }
      const Fields before = query;
      query["key-marker"] = result["NextKeyMarker"];
      query["upload-id-marker"] = result["NextUploadIdMarker"];
      if (!result.is_truncated() || query == before) return uploads;
    }
  }

  Part put_part(const Upload& upload, std::int64_t number, Bytes content) override {
    const std::string url =
        url_of(upload.key, {{"partNumber", std::to_string(number)}, {"uploadId", upload.id}});
    return {std::ssize(content),
            call("write", path_of(upload.key), {"PUT", url, {}, content}).header("etag")};
  }

  Parts parts(const Upload& upload) override {
    Parts parts;
    for (Fields query{{"uploadId", upload.id}};;) {
      const Xml result =
          ask("list the parts of", upload.key, {.url = url_of(upload.key, query)}, "ListPartsResult");
      const std::size_t before = parts.size();
      for (const pugi::xml_node& part : result.each("Part")) {
        parts[part.child("PartNumber").text().as_llong()] = {part.child("Size").text().as_llong(),
                                                             part.child_value("ETag")};
      }
      if (!result.is_truncated() || parts.size() == before) return parts;
      query["part-number-marker"] = result["NextPartNumberMarker"];
    }
  }

  void complete(const Upload& upload, const Parts& parts) override {
    pugi::xml_document document;
    pugi::xml_node list = document.append_child("CompleteMultipartUpload");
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
    const Request request{"POST",
                          url_of(upload.key, {{"uploadId", upload.id}}),
                          {{"content-type", "application/xml"}},
                          bytes_of(body)};
    int attempts = 0;
    persist("finish", path_of(upload.key), [&] {
      ++attempts;
      const Response response = open(request, {404})->take();
      // The upload is gone also if an attempt has worked whose answer was lost.
      if (response.ok()) {
        std::ignore = result_in(response, "CompleteMultipartUploadResult");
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

  // A slow request gets its 200 at once, and may then fail all the same.
  [[nodiscard]] Xml result_in(const Response& response, const char* name) const {
    Xml result(response.body);
    if (result.is("Error")) throw Setback("the server answers " + printable(complaint(response)));
    if (!result.is(name)) throw Error(Error::Kind::kIo, "the answer is not that of an S3 server");
    return result;
  }

  Xml ask(std::string_view action, const std::string& key, const Request& request, const char* name) {
    Xml result("");
    persist(action, path_of(key), [&] { result = result_in(open(request)->take(), name); });
    return result;
  }

  [[nodiscard]] std::string address_in(const std::string& region) const {
    if (!endpoint_.empty()) return endpoint_ + "/" + name_;
    if (!is_host_label(region)) throw invalid("'{}' is no AWS region", printable(region));
    const std::string host =
        fmt::format("s3.{}.amazonaws.com{}", region, region.starts_with("cn-") ? ".cn" : "");
    // No certificate covers a host name with further dots in it.
    return is_host_label(name_) ? fmt::format("https://{}.{}", name_, host)
                                : fmt::format("https://{}/{}", host, name_);
  }

  std::string current_region() {
    const std::scoped_lock lock(mutex_);
    return region_;
  }

  std::unique_ptr<Exchange> send(const Request& request) override {
    for (int turns_left = 2;; --turns_left) {
      const Credential keys = credentials_.get();
      const std::string region = current_region();
      Request whole = request;
      whole.url = address_in(region) + request.url;
      if (!keys.secret.empty()) sign_for_s3(whole, keys, region, Clock::now());
      std::unique_ptr<Exchange> exchange = Service::send(whole);
      const Response& response = exchange->response();
      if (response.ok() || turns_left == 0) return exchange;
      const Xml error(response.body);
      if (error["Code"] == "RequestTimeout" || error["Code"] == "OperationAborted")
        throw Setback("the server answers " + printable(complaint(response)));
      const std::string told =
          error["Region"].empty() ? response.header("x-amz-bucket-region") : error["Region"];
      if (response.status <= 400 && is_host_label(told) && told != region) {
        const std::scoped_lock lock(mutex_);
        region_ = told;
      } else if ((response.status != 403 && error["Code"].find("Token") == std::string::npos) ||
                 !credentials_.renew(keys)) {
        return exchange;
      }
    }
  }

  // The other fields of an error may repeat the request, with its session token.
  [[nodiscard]] std::string complaint(const Response& response) const override {
    const Xml error(response.body);
    return error["Message"].empty() ? error["Code"] : fmt::format("{} ({})", error["Message"], error["Code"]);
  }

  Error explain(const Error& error, int status) override {
    if (status != 401 && status != 403) return error;
    if (!credentials_.get().secret.empty()) {
      return advise(error, fmt::format("the credentials from {} are not valid, or do not allow it.",
                                       credentials_.origin()));
    }
    return advise(error, "no AWS credentials were found, and the bucket is not public.",
                  "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE");
  }

  std::string name_;
  std::string endpoint_ = configured_endpoint();
  std::mutex mutex_;
  std::string region_ = configured_region();  // guarded by mutex_
  Credentials credentials_ = aws_credentials(region_);
};

}  // namespace

std::shared_ptr<Bucket> s3_bucket(const std::string& name) { return std::make_shared<S3>(name); }

}  // namespace tensorferry::remote
