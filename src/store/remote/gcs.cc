// Google Cloud Storage, through its JSON API. The parts of an upload are objects in a folder beside their
// file, and are composed into it.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>

#include "core/error.h"
#include "core/json.h"
#include "core/parallel.h"
#include "core/text.h"
#include "kernel/checksum.h"
#include "store/remote/answers.h"
#include "store/remote/download.h"
#include "store/remote/settings.h"
#include "store/remote/signatures.h"

namespace tensorferry::remote {
namespace {

constexpr std::size_t kMostComposed = 32;
constexpr const char* kPartsEnding = ".orbax-checkpoint-tmp-parts/";
// It is in an upload's folder for as long as parts may be added.
constexpr const char* kOpenFile = "open";

std::string gcs_endpoint() {
  std::string url = setting({"STORAGE_EMULATOR_HOST", "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE"},
                            "https://storage.googleapis.com");
  return origin_of(url.find("://") == std::string::npos ? "http://" + url : url);
}

class Gcs final : public Bucket {
 public:
  explicit Gcs(const std::string& name) : Bucket("gs://" + name, {}), name_(name) {}

  Page list_page(const std::string& prefix, bool deep, const std::string& token) override {
    Fields query{{"prefix", prefix}, {"fields", "kind,items(name,size,generation),prefixes,nextPageToken"}};
    if (!deep) query["delimiter"] = "/";
    if (!token.empty()) query["pageToken"] = token;
    return ask("list", path_of(prefix), {.url = url_of("", "") + "?" + query_of(query)}, gcs_objects);
  }

  std::string download_url(const std::string& key) override {
    return url_of("/download", key) + "?alt=media";
  }
  [[nodiscard]] std::string version_header() const override { return "x-goog-generation"; }

  void put(const std::string& key, Bytes content) override {
    const std::string url = url_of("/upload", "") + "?uploadType=";
    if (!content.empty()) {
      const HttpRequest request{"POST", url + "media&name=" + escape(key), {}, content};
      persist("write", path_of(key), [&] {
        const std::string stored = gcs_field(open(request)->take(), "crc32c");
        if (!stored.empty() && stored != base64_crc32c(content)) throw Setback("it was damaged on its way");
      });
      return;
    }
    // Emulators fail on a request with no body. The boundary cannot be in JSON, which has no line breaks.
    const std::string body = fmt::format(
        "--part\r\nContent-Type: application/json\r\n\r\n{}\r\n"
        "--part\r\nContent-Type: application/octet-stream\r\n\r\n\r\n--part--",
        dump_json({{"name", key}}));
    call("write", path_of(key),
         {"POST", url + "multipart", {{"content-type", "multipart/related; boundary=part"}}, bytes_of(body)});
  }

  void copy(const std::string& from, const std::string& to) override {
    const std::string url = fmt::format("{}/rewriteTo/b/{}/o/{}", url_of("", from), name_, escape(to));
    for (std::string query;;) {
      const std::string token = post("copy", from, url + query, nlohmann::json::object(), "rewriteToken");
      if (token.empty()) return;
      query = "?rewriteToken=" + escape(token);
    }
  }

  void remove(const std::string& key) override {
    call("remove", path_of(key), {"DELETE", url_of("", key)}, {404});
  }

  // An object holds up to 5 TiB.
  [[nodiscard]] std::int64_t most_parts() const override { return 5 * kKiB * kGiB / kPartBytes; }

  Upload start_upload(const std::string& key) override {
    Upload upload{key, fmt::format("{:08x}", std::random_device()())};
    put(folder_of(upload) + kOpenFile, {});
    return upload;
  }

  std::vector<Upload> uploads(const std::string& key, bool /*needed*/) override {
    const std::string prefix = key + kPartsEnding;
    std::vector<Upload> uploads;
    std::vector<Object> objects = list_all(prefix);
    for (const Object& object : objects) {
      const std::vector<std::string> names = split(object.key.substr(prefix.size()), '/');
      if (names.back() == kOpenFile) uploads.push_back({key, names.front()});
    }
    // The others are what a kill left of an upload that was being cleared.
    std::erase_if(objects, [&](const Object& object) {
      return std::ranges::any_of(uploads,
                                 [&](const Upload& open) { return object.key.starts_with(folder_of(open)); });
    });
    remove_all(objects);
    return uploads;
  }

  Part put_part(const Upload& upload, std::int64_t number, Bytes content) override {
    std::string key = folder_of(upload) + std::to_string(number);
    put(key, content);
    return {std::ssize(content), std::move(key)};
  }

  Parts parts(const Upload& upload) override {
    Parts parts;
    for (const Object& object : list_all(folder_of(upload))) {
      if (const auto number = parse_index(object.key.substr(folder_of(upload).size())))
        parts[*number] = {object.size, object.key};
    }
    return parts;
  }

  void complete(const Upload& upload, const Parts& parts) override {
    std::vector<std::string> keys;
    for (const auto& [number, part] : parts) keys.push_back(part.tag);
    for (int level = 0; keys.size() > kMostComposed; ++level) {
      std::vector<std::string> groups(ceil_div(std::ssize(keys), kMostComposed));
      parallel_for(groups.size(), kRequestsInFlight, [&](std::size_t i) {
        const auto rest = std::span(keys).subspan(i * kMostComposed);
        groups[i] = fmt::format("{}group-{}-{}", folder_of(upload), level, i);
        compose(rest.first(std::min(rest.size(), kMostComposed)), groups[i]);
      });
      keys = std::move(groups);
    }
    compose(keys, upload.key);
    abort(upload);
  }

  void abort(const Upload& upload) override {
    remove(folder_of(upload) + kOpenFile);
    remove_all(list_all(folder_of(upload)));
  }

 private:
  static std::string folder_of(const Upload& upload) { return upload.key + kPartsEnding + upload.id + "/"; }

  [[nodiscard]] std::string url_of(std::string_view api, const std::string& key) const {
    return fmt::format("{}{}/storage/v1/b/{}/o{}{}", endpoint_, api, name_, key.empty() ? "" : "/",
                       escape(key));
  }

  // Returns that field of the answer.
  std::string post(std::string_view action, const std::string& key, const std::string& url,
                   const nlohmann::json& content, const char* field) {
    const std::string body = dump_json(content);
    return ask(action, path_of(key), {"POST", url, {{"content-type", "application/json"}}, bytes_of(body)},
               [&](const HttpResponse& response) { return gcs_field(response, field); });
  }

  void compose(std::span<const std::string> keys, const std::string& into) {
    nlohmann::json content{{"destination", {{"contentType", "application/octet-stream"}}}};
    for (const std::string& key : keys) content["sourceObjects"].push_back({{"name", key}});
    post("finish", into, url_of("", into) + "/compose", content, "name");
  }

  std::unique_ptr<Exchange> send(const HttpRequest& request) override {
    return send_with(credentials_, request);
  }

  Error explain(const Error& error, const Refusal& refusal) override {
    if (refusal.status == 404) return advise(error, fmt::format("there is no bucket {}.", name_));
    if (!refusal.is_about_access()) return error;
    return credentials_.explain(
        error, "Google",
        "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS");
  }

  std::string name_;
  std::string endpoint_ = gcs_endpoint();
  // As in Google's own libraries, an emulator is never sent any.
  Credentials credentials_ =
      setting({"STORAGE_EMULATOR_HOST"}).empty() ? google_credentials() : no_credentials();
};

}  // namespace

std::shared_ptr<Bucket> gcs_bucket(const std::string& name) { return std::make_shared<Gcs>(name); }

}  // namespace tensorferry::remote
