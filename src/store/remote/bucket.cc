#include "store/remote/bucket.h"

#include <algorithm>
#include <mutex>

#include "core/parallel.h"
#include "store/remote/download.h"
#include "store/remote/listing.h"
#include "store/remote/remote_store.h"

namespace tensorferry::remote {
namespace {

constexpr std::int64_t kSmallFileBytes = 64 * kKiB;

// Metadata is read in several pieces, or several times in a row. So the last small file is kept.
class LastSmallFile {
 public:
  std::shared_ptr<const std::string> content_of(const std::string& path, const InputFile& file) {
    const std::pair identity(path, file.entry().version);
    std::unique_lock lock(mutex_);
    if (identity == identity_) return content_;
    lock.unlock();
    auto content = std::make_shared<std::string>(file.entry().size, '\0');
    file.read(0, std::as_writable_bytes(std::span(*content)));
    lock.lock();
    identity_ = identity;
    return content_ = std::move(content);
  }

 private:
  std::mutex mutex_;
  std::pair<std::string, std::uint64_t> identity_;
  std::shared_ptr<const std::string> content_;
};

class SmallFile final : public InputFile {
 public:
  SmallFile(std::string path, std::unique_ptr<InputFile> file, std::shared_ptr<LastSmallFile> last)
      : path_(std::move(path)), file_(std::move(file)), last_(std::move(last)) {}

  [[nodiscard]] const Entry& entry() const override { return file_->entry(); }

  void read(std::int64_t offset, MutableBytes out) const override {
    if (out.empty() || std::ssize(out) > entry().size - offset) return file_->read(offset, out);
    const std::scoped_lock lock(mutex_);
    if (!content_) content_ = last_->content_of(path_, *file_);
    content_->copy(reinterpret_cast<char*>(out.data()), out.size(), offset);
  }

 private:
  std::string path_;
  std::unique_ptr<InputFile> file_;
  std::shared_ptr<LastSmallFile> last_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<const std::string> content_;
};

class BucketStore final : public RemoteStore {
 public:
  explicit BucketStore(std::shared_ptr<Bucket> bucket, std::optional<Listing> known = {})
      : RemoteStore(bucket->root()), bucket_(std::move(bucket)), known_(std::move(known)) {}

  [[nodiscard]] Traits traits() const override {
    return {
        .renames = false, .min_part_bytes = kPartBytes, .concurrency = kRequestsInFlight, .is_remote = true};
  }

  std::optional<Entry> stat(const std::string& path) override {
    if (known_ && known_->covers(path)) return known_->stat(path);
    if (path != root()) return bucket_->stat(key_of(path));
    return Entry{path.substr(path.rfind('/') + 1), true};
  }

  std::vector<Entry> list(const std::string& folder) override {
    if (known_ && known_->covers(folder)) return known_->list(folder);
    const std::optional<Listing> listing = fetch(folder, false, true);
    if (!listing && folder != root()) throw no_such_folder(folder);
    return listing ? listing->list(folder) : std::vector<Entry>();
  }

  std::shared_ptr<Store> snapshot(const std::string& folder, bool at_any_cost) override {
    if (known_ && known_->covers(folder)) return nullptr;
    std::optional<Listing> listing = fetch(folder, true, at_any_cost);
    return listing ? std::make_shared<BucketStore>(bucket_, std::move(listing)) : nullptr;
  }

  std::unique_ptr<InputFile> open_unchanged(const std::string& path, const Entry& seen) override {
    const std::string key = key_of(path);
    std::unique_ptr<InputFile> file =
        open_download({bucket_, bucket_->download_url(key), path, seen, bucket_->version_header(),
                       [bucket = bucket_, key] { return bucket->stat(key); }});
    if (!known_ || seen.size > kSmallFileBytes) return file;
    return std::make_unique<SmallFile>(path, std::move(file), last_small_);
  }

  std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size) override {
    return bucket_output(bucket_, key_of(path), size, false);
  }

  std::unique_ptr<OutputFile> join(const std::string& path, std::int64_t size) override {
    return bucket_output(bucket_, key_of(path), size, true);
  }

  void drop_uploads(const std::string& path) override { bucket_->drop_uploads(key_of(path)); }

  void remove(const std::string& path) override {
    std::vector<Bucket::Object> objects = objects_at(path);
    const auto others = std::partition(objects.begin(), objects.end(), is_marker);
    // A step's marker has a shorter key than those of its items.
    std::ranges::sort(objects.begin(), others, {},
                      [](const Bucket::Object& object) { return object.key.size(); });
    for (const Bucket::Object& marker : std::span(objects.begin(), others)) bucket_->remove(marker.key);
    bucket_->remove_all({others, objects.end()});
  }

  void rename(const std::string& from, const std::string& to) override {
    const std::vector<Bucket::Object> objects = objects_at(from);
    for (const bool markers : {false, true}) {
      parallel_for(objects.size(), kRequestsInFlight, [&](std::size_t i) {
        const std::string& key = objects[i].key;
        if (is_marker(objects[i]) == markers && !key.ends_with('/'))
          bucket_->copy(key, key_of(to) + key.substr(key_of(from).size()));
      });
    }
    remove(from);
  }

 private:
  static bool is_marker(const Bucket::Object& object) {
    return object.key.substr(object.key.rfind('/') + 1) == kCommitMarker;
  }

  [[nodiscard]] std::string prefix_of(const std::string& folder) const {
    return folder == root() ? "" : key_of(folder) + "/";
  }

  // Nothing if the folder is absent, or if it fills more than a page and not `all_pages` are wanted.
  std::optional<Listing> fetch(const std::string& folder, bool deep, bool all_pages) {
    const std::string prefix = prefix_of(folder);
    std::optional<Listing> listing;
    bucket_->list(prefix, deep, [&](const Bucket::Page& page) {
      if (!all_pages && !page.next.empty()) return false;
      for (const auto& [key, size, version] : page.objects) {
        if (!listing) listing.emplace(folder);
        listing->add(std::string_view(key).substr(prefix.size()), size, version);
      }
      return true;
    });
    return listing;
  }

  // It asks for a file and for a folder of that name at once, which saves a round trip.
  std::vector<Bucket::Object> objects_at(const std::string& path) {
    std::optional<Entry> entry;
    std::vector<Bucket::Object> objects;
    parallel_for(2, 2, [&](std::size_t i) {
      if (i == 0) entry = stat(path);
      if (i == 1) objects = bucket_->list_all(prefix_of(path));
    });
    if (entry && !entry->is_folder) objects.push_back({key_of(path)});
    return objects;
  }

  std::shared_ptr<Bucket> bucket_;
  std::optional<Listing> known_;
  std::shared_ptr<LastSmallFile> last_small_ = std::make_shared<LastSmallFile>();
};

}  // namespace

bool Bucket::is_below(const std::string& key, const std::string& prefix) {
  return key.starts_with(prefix) && ("/" + key + "/").find("/../") == std::string::npos;
}

void Bucket::list(const std::string& prefix, bool deep, const std::function<bool(const Page&)>& visit) {
  Pages pages(path_of(prefix));
  for (std::string token; pages.goes_on(token);) {
    Page page = list_page(prefix, deep, token);
    std::erase_if(page.objects, [&](const Object& object) { return !is_below(object.key, prefix); });
    if (!visit(page)) return;
    token = page.next;
  }
}

std::vector<Bucket::Object> Bucket::list_all(const std::string& prefix) {
  std::vector<Object> objects;
  list(prefix, true, [&](const Page& page) {
    objects.insert(objects.end(), page.objects.begin(), page.objects.end());
    return true;
  });
  return objects;
}

// One listing tells a file, a folder, their absence and that of the bucket apart.
std::optional<Entry> Bucket::stat(const std::string& key) {
  const std::string name = key.substr(key.rfind('/') + 1);
  const std::string folder = key + "/";
  std::optional<Entry> entry;
  list(key, false, [&](const Page& page) {
    bool is_past = false;
    for (const Object& object : page.objects) {
      if (object.key == key && !entry) entry = {name, false, object.size, object.version};
      if (object.key == folder) entry = {name, true};
      is_past = is_past || object.key >= folder;
    }
    return !is_past;
  });
  return entry;
}

void Bucket::remove_all(std::span<const Object> objects) {
  parallel_for(objects.size(), kRequestsInFlight, [&](std::size_t i) { remove(objects[i].key); });
}

void Bucket::drop_uploads(const std::string& key, const std::string& spared) {
  for (const Upload& upload : uploads(key, false)) {
    if (upload.id != spared) abort(upload);
  }
}

std::shared_ptr<Store> bucket_store(std::shared_ptr<Bucket> bucket) {
  return std::make_shared<BucketStore>(std::move(bucket));
}

}  // namespace tensorferry::remote
