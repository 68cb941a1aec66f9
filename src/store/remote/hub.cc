#include <boost/algorithm/string/replace.hpp>
#include <mutex>

#include "store/local_store.h"
#include "store/remote/answers.h"
#include "store/remote/download.h"
#include "store/remote/listing.h"
#include "store/remote/remote_store.h"
#include "store/remote/settings.h"
#include "store/remote/waits.h"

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
  // Says where the requests for one file go.
  struct Target {
    std::timed_mutex mutex;  // held while the Hub is asked, so that one thread asks for all
    std::string url;         // empty until it is known
  };

  [[nodiscard]] bool is_own(const std::string& url) const { return origin_of(url) == origin_of(endpoint_); }

  // Follows redirects, and leaves the last address in `request`. A HEAD only goes as far as the Hub's own
  // addresses.
  std::unique_ptr<HttpCall> follow(HttpRequest& request) {
    for (int count = 0;; ++count) {
      std::unique_ptr<HttpCall> call =
          is_own(request.url) ? send_with(credentials_, request) : Service::send(request);
      const std::string next = call->redirect();
      if (next.empty() || count == kMostRedirects) return call;
      if (request.url.starts_with("https:") && !next.starts_with("https:"))
        throw Error(Error::Kind::kIo, "the server redirects to an address without TLS");
      request.url = next;
      if (request.method == "HEAD" && !is_own(next)) return call;
    }
  }

  Target& target_of(const std::string& url) {
    const std::scoped_lock lock(mutex_);
    return targets_[url];
  }

  std::unique_ptr<HttpCall> send(const HttpRequest& request) override {
    HttpRequest sent = request;
    if (!request.headers.contains("range")) return follow(sent);
    Target& target = target_of(request.url);
    for (std::string expired;;) {
      std::unique_lock lock = Wait().lock(target.mutex);
      if (target.url == expired) {
        // An address that was signed for one range would serve no other.
        HttpRequest head{"HEAD", request.url};
        std::unique_ptr<HttpCall> call = follow(head);
        // A mirror may not know HEAD.
        if (const int status = call->response().status; status >= 400 && status != 405 && status != 501)
          return call;
        target.url = head.url;
      }
      const std::string url = sent.url = target.url;
      lock.unlock();
      std::unique_ptr<HttpCall> call = follow(sent);
      const Refusal refusal = call->response().ok() ? Refusal() : refusal_in(call->response());
      if (call->response().ok() || refusal.may_pass) return call;
      // Any other answer may mean that the address has expired.
      if (std::exchange(expired, url).empty()) continue;
      if (is_own(sent.url) || !refusal.is_about_access()) return call;
      throw advise(Error(Error::Kind::kIo, refusal.message()),
                   fmt::format("the Hub allows the download, but {}, or a proxy before it, does not.",
                               printable(origin_of(sent.url))));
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
  std::map<std::string, Target> targets_;  // guarded by mutex_
};

class HubStore final : public RemoteStore {
 public:
  explicit HubStore(const StoreUrl& url)
      : RemoteStore(url.root),
        model_(url.name),
        revision_(url.revision),
        cache_{local_store(), path_setting({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hub_home() + "/hub") +
                                  "/models--" + boost::replace_all_copy(model_, "/", "--")} {}

  // A commit of the Hub is complete, so what is in it needs no marker.
  [[nodiscard]] Traits traits() const override {
    return {.concurrency = kRequestsInFlight, .is_writable = false, .is_remote = true};
  }

  std::string commit_id() override { return commit().id; }

  void pin_to(const std::string& id) override {
    if (is_hash(revision_) && revision_ != id) {
      throw advise(
          invalid("the processes find different commits of {}: {} and {}", model_, printable(id), revision_),
          "the branch has just moved, or a host has fallen back to its cache.", "start the job again");
    }
    revision_ = id;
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

 private:
  struct Commit {
    std::string id;
    Listing files;
    Fields blobs;
  };

  const Commit& commit() {
    const auto lock = Wait().lock(mutex_);
    if (commit_) return *commit_;
    std::string id;
    try {
      if (is_offline_) {
        throw invalid("{} is not in {}, and HF_HUB_OFFLINE is set",
                      printable(is_hash(revision_) ? fmt::format("hf://{}@{}", model_, revision_) : root()),
                      cache_.shown());
      }
      id = hub_->ask("find", root(), {.url = api_url("revision/" + escape(revision_))}, hub_commit);
      return commit_.emplace(fetch_commit(id));
    } catch (const Error& error) {
      // As in the Hub's own library, the cache stands in during an outage, or for a token that has lapsed.
      const auto* refused = dynamic_cast<const Refused*>(&error);
      if (error.kind() == Error::Kind::kCancelled || (refused != nullptr && refused->status == 404)) throw;
      commit_ = cached_commit(id.empty() ? revision_ : id);
      if (!commit_) throw;
      return *commit_;
    }
  }

  [[nodiscard]] std::string api_url(const std::string& resource) const {
    return fmt::format("{}/api/models/{}/{}", hub_->endpoint(), model_, resource);
  }

  Commit fetch_commit(const std::string& id) {
    Commit commit{id, Listing(root())};
    Pages pages(root());
    for (std::string url = api_url("tree/" + id + "?recursive=true"); pages.goes_on(url);) {
      const HubPage page = hub_->ask("list", root(), {.url = url}, hub_files);
      for (const auto& [path, size, blob] : page.files) {
        commit.files.add(path, size, commit.id);
        if (!blob.empty()) commit.blobs[path] = blob;
      }
      url = page.next;
    }
    return commit;
  }

  [[nodiscard]] std::optional<Commit> cached_commit(const std::string& revision) const {
    const std::string id = is_hash(revision) ? revision : text_of_file((cache_ / "refs" / revision).path);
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
        commit.files.add(prefix + entry.name, entry.size, commit.id);
      }
    }
  }

  std::string model_;
  std::string revision_;
  Location cache_;
  bool is_offline_ = is_switched_on("HF_HUB_OFFLINE") || is_switched_on("TRANSFORMERS_OFFLINE");
  std::shared_ptr<Hub> hub_ = std::make_shared<Hub>();
  std::timed_mutex mutex_;
  std::optional<Commit> commit_;
};

}  // namespace

std::shared_ptr<Store> hub_store(const StoreUrl& url) { return std::make_shared<HubStore>(url); }

}  // namespace tensorferry::remote
