// Google Cloud Storage, through its JSON API. The parts of an upload are objects in a folder beside their
// file, and are composed into it. Those of a private upload lie beside it, and the composition deletes them.
// The XML API's multipart uploads would need no such objects, but they take no preconditions, and a resumable
// upload has only one connection.
#include <algorithm>
#include <boost/algorithm/string/predicate.hpp>
#include <mutex>
#include <nlohmann/json.hpp>
#include <random>

#include "core/error.h"
#include "core/json.h"
#include "core/lists.h"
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
// This file is in an upload's folder for as long as parts may be added.
constexpr const char* kOpenFile = "open";

std::string gcs_endpoint() {
  std::string url = setting({"STORAGE_EMULATOR_HOST", "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE"},
                            "https://storage.googleapis.com");
  return origin_of(url.find("://") == std::string::npos ? "http://" + url : url);
}

// Returns an id that sorts by time.
std::string new_upload_id() {
  const std::chrono::nanoseconds now = Clock::now().time_since_epoch();
  return fmt::format("{:016x}{:08x}", now.count(), std::random_device()());
}

// Returns the metadata by which a request whose answer was lost knows the object that it made.
nlohmann::json marked_with(const std::string& id) {
  return {{"contentType", "application/octet-stream"}, {"metadata", {{kGcsUploadKey, id}}}};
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

  void copy(const Object& from, const std::string& to, const Approval& approve) override {
    const std::string url = fmt::format("{}/rewriteTo/b/{}/o/{}", url_of("", from.key), name_, escape(to));
    // A CRC-32C could not identify the copy: it is the same for all files of one size that end in their own,
    // as OCDBT's manifests and zarr's chunks do.
    const std::string id = new_upload_id();
    const std::string body = dump_json(marked_with(id));
    const auto write = [&](const Precondition& precondition) {
      // A large object takes several requests.
      for (std::string token;;) {
        HttpRequest request = json_request(url, body);
        if (!from.tag.empty()) add_parameter(request, "sourceGeneration", from.tag);
        if (!token.empty()) add_parameter(request, "rewriteToken", token);
        const Outcome outcome =
            change("copy to", to, request, precondition,
                   [&](const HttpResponse& response) { token = gcs_field(response, "rewriteToken"); });
        if (outcome != Outcome::kDone || token.empty()) return outcome;
      }
    };
    write_approved(to, approve, write, [&](const Object& /*found*/) { return describe(to).upload == id; });
  }

  // An object holds up to 5 TiB.
  [[nodiscard]] std::int64_t most_parts() const override { return 5 * kKiB * kGiB / kPartBytes; }

  Upload start_upload(const std::string& key) override {
    Upload upload{key, new_upload_id()};
    put(parts_prefix(upload) + kOpenFile, {});
    return upload;
  }

  // The parts have the save's id in their names, like the key, so whoever clears that save clears them too.
  Upload start_private_upload(const std::string& key) override {
    return {.key = key, .id = new_upload_id(), .is_private = true};
  }

  std::vector<Upload> uploads(const std::string& key, bool /*needed*/) override {
    const std::string prefix = key + kPartsEnding;
    std::vector<Upload> uploads;
    std::vector<Object> objects = list_all(prefix);
    for (const Object& object : objects) {
      const std::vector<std::string> names = split(object.key.substr(prefix.size()), '/');
      if (names.back() == kOpenFile) uploads.push_back({key, names.front(), names.front()});
    }
    // The others are what a kill left of an upload that was being cleared.
    std::erase_if(objects, [&](const Object& object) {
      return std::ranges::any_of(
          uploads, [&](const Upload& open) { return object.key.starts_with(parts_prefix(open)); });
    });
    remove_all(objects);
    return uploads;
  }

  Part put_part(const Upload& upload, std::int64_t number, Bytes content) override {
    std::string key = parts_prefix(upload) + std::to_string(number);
    put(key, content);
    return {std::ssize(content), std::move(key)};
  }

  Parts parts(const Upload& upload) override {
    Parts parts;
    for (const Object& object : list_all(parts_prefix(upload))) {
      if (const auto number = parse_index(object.key.substr(parts_prefix(upload).size())))
        parts[*number] = {object.size, object.key};
    }
    return parts;
  }

  void complete(const Upload& upload, const Parts& parts, const Approval& approve) override {
    auto keys = mapped(parts, [](const auto& part) { return part.second.tag; });
    for (int level = 0; keys.size() > kMostComposed; ++level) {
      std::vector<std::string> groups(ceil_div(std::ssize(keys), kMostComposed));
      parallel_for(groups.size(), kRequestsInFlight, [&](std::size_t i) {
        const auto rest = std::span(keys).subspan(i * kMostComposed);
        groups[i] = fmt::format("{}group-{}-{}", parts_prefix(upload), level, i);
        std::ignore =
            compose(upload, rest.first(std::min(rest.size(), kMostComposed)), groups[i], std::nullopt);
      });
      keys = std::move(groups);
    }
    write_approved(
        upload.key, approve,
        [&](const Precondition& precondition) { return compose(upload, keys, upload.key, precondition); },
        [&](const Object& found) { return describe(found.key).upload == upload.id; });
    // An emulator may ignore deleteSourceObjects.
    if (upload.is_private && !deletes_sources_) deletes_sources_ = !find(keys.front());
    if (!upload.is_private || !deletes_sources_) abort(upload);
  }

  void abort(const Upload& upload) override {
    if (upload.is_private) return remove_all(list_all(parts_prefix(upload)));
    remove({parts_prefix(upload) + kOpenFile});
    remove_all(list_all(parts_prefix(upload)));
    if (layout(upload.key).is_hierarchical) remove_empty(upload.key + kPartsEnding);
  }

 private:
  static std::string parts_prefix(const Upload& upload) {
    return upload.is_private ? upload.key + "-part-" : upload.key + kPartsEnding + upload.id + "/";
  }

  [[nodiscard]] std::string url_of(std::string_view api, const std::string& key) const {
    return fmt::format("{}{}/storage/v1/b/{}/o{}{}", endpoint_, api, name_, key.empty() ? "" : "/",
                       escape(key));
  }

  [[nodiscard]] std::string bucket_url(std::string_view resource) const {
    return fmt::format("{}/storage/v1/b/{}/{}", endpoint_, name_, resource);
  }

  static void add_parameter(HttpRequest& request, std::string_view name, std::string_view value) {
    request.url += fmt::format("{}{}={}", boost::contains(request.url, "?") ? '&' : '?', name, escape(value));
  }

  // The request points into `body`, which must outlive it.
  static HttpRequest json_request(const std::string& url, std::string_view body) {
    return {"POST", url, {{"content-type", "application/json"}}, bytes_of(body)};
  }

  std::string object_url(const std::string& key) override { return url_of("", key); }
  std::string download_url(const std::string& key) override {
    return url_of("/download", key) + "?alt=media";
  }
  [[nodiscard]] std::string version_header() const override { return "x-goog-generation"; }

  std::optional<Object> head(const std::string& key) override {
    const HttpResponse response = open({.url = url_of("", key)}, {404})->take();
    if (!response.ok()) return std::nullopt;
    Object object = gcs_object(response).object;
    object.key = key;
    return object;
  }

  // Returns the object's metadata, which is empty if there is no such object.
  GcsObject describe(const std::string& key) {
    const auto parse = [](const HttpResponse& response) {
      return response.ok() ? gcs_object(response) : GcsObject();
    };
    return ask("find", path_of(key), {.url = url_of("", key)}, parse, {404});
  }

  void add_precondition(HttpRequest& request, const std::string& tag) const override {
    add_parameter(request, "ifGenerationMatch", tag.empty() ? "0" : tag);
  }

  [[nodiscard]] bool has_unique_tags() const override { return true; }
  [[nodiscard]] std::size_t most_in_batch() const override { return 100; }

  // A URL is escaped, so it cannot hold the boundary's line.
  std::vector<Object> remove_batch(std::span<const Object> objects) override {
    std::string body;
    for (const Object& object : objects) {
      HttpRequest inner{.url = object_url(object.key).substr(endpoint_.size())};
      if (!object.tag.empty()) add_precondition(inner, object.tag);
      body += fmt::format("--part\r\nContent-Type: application/http\r\n\r\nDELETE {} HTTP/1.1\r\n\r\n\r\n",
                          inner.url);
    }
    body += "--part--\r\n";
    const HttpRequest request{.method = "POST",
                              .url = endpoint_ + "/batch/storage/v1",
                              .headers = {{"content-type", "multipart/mixed; boundary=part"}},
                              .body = bytes_of(body),
                              .may_race = std::ranges::none_of(objects, &std::string::empty, &Object::tag)};
    const std::vector<int> statuses = gcs_batch_statuses(open(request)->take());
    std::vector<Object> left;
    for (std::size_t i = 0; i < objects.size(); ++i) {
      if (statuses.size() != objects.size() || statuses[i] / 100 != 2) left.push_back(objects[i]);
    }
    return left;
  }

  Outcome put_if(const std::string& key, Bytes content, Precondition precondition) override try {
    const std::string url = url_of("/upload", "") + "?uploadType=";
    if (!content.empty()) {
      const auto check = [&](const HttpResponse& response) {
        const std::string stored = gcs_field(response, "crc32c");
        if (stored.empty() || stored == base64_crc32c(content)) return;
        // The next attempt is to replace what this one has stored.
        const std::string generation = gcs_field(response, "generation");
        if (precondition && !generation.empty()) precondition = generation;
        throw Setback("it was damaged on its way");
      };
      return change("write", key, {"POST", url + "media&name=" + escape(key), {}, content}, precondition,
                    check);
    }
    // Emulators fail on a request with no body. The boundary cannot be in JSON, which has no line breaks.
    const std::string body = fmt::format(
        "--part\r\nContent-Type: application/json\r\n\r\n{}\r\n"
        "--part\r\nContent-Type: application/octet-stream\r\n\r\n\r\n--part--",
        dump_json({{"name", key}}));
    return change(
        "write", key,
        {"POST", url + "multipart", {{"content-type", "multipart/related; boundary=part"}}, bytes_of(body)},
        precondition);
  } catch (const Refused& refused) {
    if (refused.status == 401 || refused.status == 404 || !layout(key).is_zonal) throw;
    throw advise(
        Error(Error::Kind::kIo, first_line(refused)),
        fmt::format("{} is a zonal (Rapid) bucket, which takes no writes through the JSON API.", name_),
        "write to a regional bucket, or to a disk and copy that with `gcloud storage cp`");
  }

  Outcome compose(const Upload& upload, std::span<const std::string> keys, const std::string& into,
                  const Precondition& precondition) try {
    nlohmann::json content{{"destination", marked_with(upload.id)}};
    for (const std::string& key : keys) content["sourceObjects"].push_back({{"name", key}});
    // A shared upload keeps its parts, since a resumed job must find them all.
    if (upload.is_private) content["deleteSourceObjects"] = true;
    const std::string body = dump_json(content);
    return change("finish", into, json_request(url_of("", into) + "/compose", body), precondition,
                  [](const HttpResponse& response) { std::ignore = gcs_field(response, "name"); });
  } catch (const Refused& refused) {
    if (refused.status != 404) throw;
    // The parts are also gone if an attempt has worked whose response was lost.
    if (upload.is_private && describe(into).upload == upload.id) return Outcome::kDone;
    throw upload_dropped(upload);
  }

  // A bucket that does not tell counts as an ordinary one. The permission to list `key` is enough to ask.
  GcsLayout layout(const std::string& key) {
    std::unique_lock lock(mutex_);
    if (layout_) return *layout_;
    lock.unlock();
    GcsLayout told;
    try {
      told = ask("find", root(), {.url = bucket_url("storageLayout?prefix=" + escape(key))}, gcs_layout);
    } catch (const Error& error) {
      if (error.kind() == Error::Kind::kCancelled) throw;
    }
    lock.lock();
    return layout_.emplace(told);
  }

  void remove_real_folders(const std::string& prefix) override {
    if (!layout(prefix).is_hierarchical) return;
    std::map<std::ptrdiff_t, std::vector<std::string>, std::greater<>> by_depth;
    Pages pages(path_of(prefix));
    for (std::string token; pages.goes_on(token);) {
      HttpRequest request{.url = bucket_url("folders?prefix=" + escape(prefix))};
      if (!token.empty()) add_parameter(request, "pageToken", token);
      const Page page = ask("list", path_of(prefix), request, gcs_folders);
      for (const Object& folder : page.objects) {
        if (is_below(folder.key, prefix)) by_depth[std::ranges::count(folder.key, '/')].push_back(folder.key);
      }
      token = page.next;
    }
    for (const auto& level : by_depth) {
      const std::vector<std::string>& folders = level.second;
      // The server refuses to remove a folder that is not empty.
      parallel_for(folders.size(), kRequestsInFlight, [&](std::size_t i) {
        call("remove", path_of(folders[i]), {"DELETE", bucket_url("folders/" + escape(folders[i]))},
             {400, 404, 409, 412});
      });
    }
  }

  std::unique_ptr<HttpCall> send(const HttpRequest& request) override {
    return send_with(credentials_, request);
  }

  Error explain(const Error& error, const Refusal& refusal) override {
    if (refusal.status == 404 && !boost::icontains(refusal.words, "object"))
      return advise(error, fmt::format("there is no bucket {}.", name_));
    if (!refusal.is_about_access()) return error;
    return credentials_.explain(
        error, "Google",
        "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS");
  }

  std::string name_;
  std::string endpoint_ = gcs_endpoint();
  // As in Google's own libraries, an emulator is never sent credentials.
  Credentials credentials_ =
      setting({"STORAGE_EMULATOR_HOST"}).empty() ? google_credentials() : no_credentials();
  std::atomic<bool> deletes_sources_ = false;  // the server has been seen to do so
  std::mutex mutex_;
  std::optional<GcsLayout> layout_;  // guarded by mutex_
};

}  // namespace

std::shared_ptr<Bucket> gcs_bucket(const std::string& name) { return std::make_shared<Gcs>(name); }

}  // namespace tensorferry::remote
