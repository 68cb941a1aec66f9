#include "store/remote/hub.h"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <mutex>
#include <set>

#include "store/local_store.h"
#include "store/remote/download.h"
#include "store/remote/json_fields.h"
#include "store/remote/listing.h"
#include "store/remote/remote_store.h"
#include "store/remote/settings.h"

namespace tensorferry::remote {
namespace {

constexpr int kMostRedirects = 8;

std::string hub_home() {
  return setting({"HF_HOME"}, setting({"XDG_CACHE_HOME"}, home_folder() + "/.cache") + "/huggingface");
}

bool is_hash(const std::string& text) {
  return text.size() >= 40 && text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

// From a header such as: <https://...>; rel="next"
std::string next_page(const Response& response) {
  const std::string links = response.header("link");
  const std::size_t next = links.find("rel=\"next\"");
  const std::size_t start = links.rfind('<', next) + 1;
  return next == std::string::npos ? "" : links.substr(start, links.find('>', start) - start);
}

// The Hub redirects a request for a large file to a signed address elsewhere, and limits how often it is
// asked.
class Hub final : public Service {
 public:
  Hub() {
    endpoint_.erase(endpoint_.find_last_not_of('/') + 1);
    if (token_.empty()) token_ = text_of_file(setting({"HF_TOKEN_PATH"}, hub_home() + "/token"));
  }

  [[nodiscard]] const std::string& endpoint() const { return endpoint_; }

 private:
  std::unique_ptr<Exchange> send_to(const std::string& url, Request request) {
    request.url = url;
    if (!token_.empty() && origin_of(url) == origin_of(endpoint_))
      request.headers["authorization"] = "Bearer " + token_;
    return Service::send(request);
  }

  std::unique_ptr<Exchange> send(const Request& request) override {
    std::unique_lock lock(mutex_);
    const std::string known = targets_[request.url];
    lock.unlock();
    if (!known.empty()) {
      std::unique_ptr<Exchange> exchange = send_to(known, request);
      // Any other answer may mean that the address has expired.
      if (const int status = exchange->response().status; status < 300 || status >= 429) return exchange;
    }
    std::string url = request.url;
    for (int count = 0;; ++count) {
      std::unique_ptr<Exchange> exchange = send_to(url, request);
      const std::string target = exchange->redirect();
      if (target.empty() || count == kMostRedirects) {
        lock.lock();
        targets_[request.url] = count > 0 && exchange->response().ok() ? url : "";
        return exchange;
      }
      if (url.starts_with("https:") && !target.starts_with("https:"))
        throw Error(Error::Kind::kIo, "the server redirects to an address without TLS");
      url = target;
    }
  }

  [[nodiscard]] std::string complaint(const Response& response) const override {
    const std::string words = response.header("x-error-message");
    return words.empty() ? Service::complaint(response) : words;
  }

  Error explain(const Error& error, int status) override {
    if (status == 404) return advise(error, "there is no such model or revision, or it is private.");
    if (status != 401 && status != 403) return error;
    return advise(error, "the model is gated or private, or there is none of that name.",
                  token_.empty() ? "accept its terms on the Hub, and set HF_TOKEN or run `hf auth login`"
                                 : "accept its terms on the Hub, with the account that the token belongs to");
  }

  std::string endpoint_ = setting({"HF_ENDPOINT"}, "https://huggingface.co");
  std::string token_ = setting({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  std::mutex mutex_;
  Fields targets_;  // where each address last led
};

class HubStore final : public RemoteStore {
 public:
  HubStore(std::string root, const std::string& model, std::string revision)
      : RemoteStore(std::move(root)),
        model_(model),
        revision_(std::move(revision)),
        cache_{local_store(), setting({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hub_home() + "/hub") +
                                  "/models--" + boost::replace_all_copy(model, "/", "--")} {}

  // A commit of the Hub is whole, so what is in it needs no marker.
  [[nodiscard]] Traits traits() const override {
    return {.concurrency = kRequestsInFlight, .is_writable = false, .is_remote = true};
  }

  std::optional<Entry> stat(const std::string& path) override { return commit().files.stat(path); }
  std::vector<Entry> list(const std::string& folder) override { return commit().files.list(folder); }

  std::unique_ptr<InputFile> open_unchanged(const std::string& path, const Entry& seen) override {
    const Commit& pinned = commit();
    const std::string key = key_of(path);
    std::vector<Location> copies{cache_ / "snapshots" / pinned.id / key};
    if (pinned.blobs.contains(key)) copies.push_back(cache_ / "blobs" / pinned.blobs.at(key));
    for (const Location& copy : copies) {
      std::unique_ptr<InputFile> file = copy.store->open(copy.path);
      if (file && file->entry().size == seen.size) return file;
    }
    return open_download(
        {hub_, fmt::format("{}/{}/resolve/{}/{}", hub_->endpoint(), model_, pinned.id, escape_path(key)),
         path, seen});
  }

  std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t /*size*/) override {
    throw unable("write", path);
  }
  std::unique_ptr<OutputFile> join(const std::string& path, std::int64_t /*size*/) override {
    throw unable("write", path);
  }
  void remove(const std::string& path) override { throw unable("remove", path); }
  void rename(const std::string& from, const std::string& /*to*/) override { throw unable("move", from); }

 private:
  struct Commit {
    std::string id;
    Listing files;
    Fields blobs;  // each file's name in the cache, which other commits may share
  };

  const Commit& commit() {
    const std::scoped_lock lock(mutex_);
    if (commit_) return *commit_;
    try {
      if (is_offline_)
        throw invalid("{} is not in {}, and HF_HUB_OFFLINE is set", printable(root()), cache_.shown());
      return commit_.emplace(fetch_commit());
    } catch (const Error& error) {
      if (!hub_->has_answered() && error.kind() != Error::Kind::kCancelled) commit_ = cached_commit();
      if (!commit_) throw;
      return *commit_;
    }
  }

  Commit fetch_commit() {
    const std::string api = fmt::format("{}/api/models/{}", hub_->endpoint(), model_);
    const Response about = hub_->call("find", root(), {.url = api + "/revision/" + escape(revision_)});
    Commit commit{text_at(Json::parse(about.body, nullptr, false), "sha"), Listing(root())};
    const auto no_hub = [&] {
      return invalid("cannot list {}: the answer is not that of the Hub", printable(root()));
    };
    if (!is_hash(commit.id)) throw no_hub();
    std::set<std::string> asked;
    for (std::string url = api + "/tree/" + commit.id + "?recursive=true"; !url.empty();) {
      const Response response = hub_->call("list", root(), {.url = url});
      const Json page = Json::parse(response.body, nullptr, false);
      if (!page.is_array() || !asked.insert(url).second) throw no_hub();
      for (const Json& file : page) {
        if (text_at(file, "type") != "file") continue;
        const std::string blob = text_at(field_at(file, "lfs").is_object() ? file["lfs"] : file, "oid");
        commit.files.add(text_at(file, "path"), count_at(file, "size").value_or(0), version_of(commit.id));
        if (is_hash(blob)) commit.blobs[text_at(file, "path")] = blob;
      }
      url = next_page(response);
    }
    return commit;
  }

  [[nodiscard]] std::optional<Commit> cached_commit() const {
    const std::string id = is_hash(revision_) ? revision_ : text_of_file((cache_ / "refs" / revision_).path);
    if (!is_hash(id) || !(cache_ / "snapshots" / id).is_folder()) return std::nullopt;
    Commit commit{id, Listing(root())};
    add_cached(cache_ / "snapshots" / id, "", commit);
    return commit;
  }

  static void add_cached(const Location& folder, const std::string& prefix, Commit& commit) {
    for (const Entry& entry : folder.list()) {
      if (entry.is_folder) {
        add_cached(folder / entry.name, prefix + entry.name + "/", commit);
      } else if ((folder / entry.name).is_file()) {
        commit.files.add(prefix + entry.name, entry.size, version_of(commit.id));
      }
    }
  }

  std::string model_;
  std::string revision_;
  Location cache_;
  bool is_offline_ = is_switched_on("HF_HUB_OFFLINE");
  std::shared_ptr<Hub> hub_ = std::make_shared<Hub>();
  std::mutex mutex_;
  std::optional<Commit> commit_;
};

}  // namespace

std::shared_ptr<Store> hub_store(std::string root, const std::string& model, std::string revision) {
  return std::make_shared<HubStore>(std::move(root), model, std::move(revision));
}

}  // namespace tensorferry::remote
