#include "store/remote/hub.h"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <mutex>

#include "store/local_store.h"
#include "store/remote/answers.h"
#include "store/remote/download.h"
#include "store/remote/listing.h"
#include "store/remote/remote_store.h"
#include "store/remote/settings.h"

namespace tensorferry::remote {
namespace {

constexpr int kMostRedirects = 8;

std::string hub_home() {
  return path_setting({"HF_HOME"}, setting({"XDG_CACHE_HOME"}, "~/.cache") + "/huggingface");
}

// The Hub's own tools renew the token in their file.
Credentials hub_credentials() {
  if (is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return no_credentials();
  return {"", [token = setting({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}),
               file = path_setting({"HF_TOKEN_PATH"}, hub_home() + "/token")] {
            return Credential{.secret = token.empty() ? text_of_file(file) : token};
          }};
}

// The Hub redirects a request for a large file to a signed address elsewhere, and limits how often it is
// asked.
class Hub final : public Service {
 public:
  [[nodiscard]] const std::string& endpoint() const { return endpoint_; }

 private:
  std::unique_ptr<Exchange> send_to(const std::string& url, HttpRequest request) {
    request.url = url;
    return origin_of(url) == origin_of(endpoint_) ? send_with(credentials_, request) : Service::send(request);
  }

  std::unique_ptr<Exchange> send(const HttpRequest& request) override {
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

  Error explain(const Error& error, const Refusal& refusal) override {
    if (refusal.status == 404) return advise(error, "there is no such model or revision, or it is private.");
    if (!refusal.is_about_access()) return error;
    return advise(error, "the model is gated or private, or there is none of that name.",
                  credentials_.get().secret.empty()
                      ? "accept its terms on the Hub, and set HF_TOKEN or run `hf auth login`"
                      : "accept its terms on the Hub, with the account that the token belongs to");
  }

  std::string endpoint_ = without_end_slashes(setting({"HF_ENDPOINT"}, "https://huggingface.co"));
  Credentials credentials_ = hub_credentials();
  std::mutex mutex_;
  Fields targets_;  // where each address last led
};

class HubStore final : public RemoteStore {
 public:
  explicit HubStore(const StoreUrl& url)
      : RemoteStore(url.root),
        model_(url.name),
        revision_(url.revision),
        cache_{local_store(), path_setting({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hub_home() + "/hub") +
                                  "/models--" + boost::replace_all_copy(model_, "/", "--")} {}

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
    Fields blobs;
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
    Commit commit{hub_->ask("find", root(), {.url = api + "/revision/" + escape(revision_)}, hub_commit),
                  Listing(root())};
    Pages pages(root());
    for (std::string url = api + "/tree/" + commit.id + "?recursive=true"; pages.goes_on(url);) {
      const HubPage page = hub_->ask("list", root(), {.url = url}, hub_files);
      for (const auto& [path, size, blob] : page.files) {
        commit.files.add(path, size, version_of(commit.id));
        if (!blob.empty()) commit.blobs[path] = blob;
      }
      url = page.next;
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
  bool is_offline_ = is_switched_on("HF_HUB_OFFLINE") || is_switched_on("TRANSFORMERS_OFFLINE");
  std::shared_ptr<Hub> hub_ = std::make_shared<Hub>();
  std::mutex mutex_;
  std::optional<Commit> commit_;
};

}  // namespace

std::shared_ptr<Store> hub_store(const StoreUrl& url) { return std::make_shared<HubStore>(url); }

}  // namespace tensorferry::remote
