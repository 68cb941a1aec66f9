// Presents a Bucket as a Store, with paths for its keys and folders for their prefixes.
#include <mutex>

#include "core/parallel.h"
#include "store/remote/bucket.h"
#include "store/remote/download.h"
#include "store/remote/listing.h"
#include "store/remote/remote_store.h"

namespace tensorferry::remote {
namespace {

constexpr std::int64_t kSmallFileBytes = 64 * kKiB;

// Caches the last small file, since metadata is read in several pieces, or several times in a row.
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

  void drop() {
    const std::scoped_lock lock(mutex_);
    identity_ = {};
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
    return {.renames = false,
            .min_part_bytes = kPartBytes,
            .concurrency = kRequestsInFlight,
            .is_remote = true,
            .large_file_bytes = kLargeObjectBytes,
            .needs_equal_parts = bucket_->needs_equal_parts()};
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

  std::vector<Entry> list_files(const std::string& folder) override {
    if (known_ && known_->covers(folder)) return known_->list_files(folder);
    const std::optional<Listing> listing = fetch(folder, true, true);
    return listing ? listing->list_files(folder) : std::vector<Entry>();
  }

  std::shared_ptr<Store> snapshot(const std::string& folder, bool at_any_cost) override {
    if (known_ && known_->covers(folder)) return nullptr;
    std::optional<Listing> listing = fetch(folder, true, at_any_cost);
    return listing ? std::make_shared<BucketStore>(bucket_, std::move(listing)) : nullptr;
  }

  std::unique_ptr<InputFile> open_unchanged(const std::string& path, const Entry& seen) override {
    std::unique_ptr<InputFile> file = bucket_->download(key_of(path), seen);
    if (!known_ || seen.size > kSmallFileBytes) return file;
    return std::make_unique<SmallFile>(path, std::move(file), last_small_);
  }

  std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size) override {
    return bucket_output(bucket_, key_of(path), size, false, {});
  }

  std::unique_ptr<OutputFile> join(const std::string& path, std::int64_t size) override {
    return bucket_output(bucket_, key_of(path), size, true, {});
  }

  std::unique_ptr<OutputFile> create_if(const std::string& path, std::int64_t size, bool joins,
                                        Approval approve) override {
    return bucket_output(bucket_, key_of(path), size, joins, std::move(approve));
  }

  bool compare_and_swap(const std::string& path, const std::optional<std::string>& expected,
                        const std::optional<std::string>& wanted) override {
    return bucket_->compare_and_swap(key_of(path), expected, wanted);
  }

  bool move_file(const std::string& from, const std::string& to, const Approval& approve) override {
    // The source counts as absent only after a second request confirms it.
    std::optional<Bucket::Object> source = bucket_->find(key_of(from));
    if (!source) source = bucket_->find(key_of(from));
    if (!source || from == to) return source.has_value();
    try {
      bucket_->copy(*source, key_of(to), approve);
    } catch (const Refused& refused) {
      if (refused.status != 404 && refused.status != 412) throw;
      const std::optional<Bucket::Object> now = bucket_->find(source->key);
      if (!now) return false;
      if (now->tag != source->tag) throw changed_while_read(from);
      throw;
    }
    bucket_->remove(*source);
    return true;
  }

  void remove_files(const std::string& folder, std::span<const Entry> files) override {
    std::vector<Bucket::Object> objects;
    for (const Entry& file : files) objects.push_back({prefix_of(folder) + file.name, file.size, file.tag});
    bucket_->remove_all(objects);
  }

  void remove_empty(const std::string& folder) override { bucket_->remove_empty(prefix_of(folder)); }

  std::shared_ptr<Store> live() override { return known_ ? std::make_shared<BucketStore>(bucket_) : nullptr; }

  void drop_cache() override { last_small_->drop(); }

  void drop_uploads(const std::string& path) override {
    for (const Bucket::Upload& upload : bucket_->uploads(key_of(path), false)) bucket_->abort(upload);
  }

  void drop_uploads_if(const std::string& folder,
                       const std::function<bool(const std::string&)>& is_dropped) override {
    for (const Bucket::Upload& upload : bucket_->uploads(key_of(folder), false)) {
      if (is_dropped(upload.key)) bucket_->abort(upload);
    }
  }

  void remove(const std::string& path) override {
    bucket_->remove_all(objects_at(path), Bucket::Seen::kJustNow);
  }

 private:
  [[nodiscard]] std::string prefix_of(const std::string& folder) const {
    return folder == root() ? "" : key_of(folder) + "/";
  }

  // Lists a folder. Returns nullopt if it is absent, or if it fills more than a page and `all_pages` is
  // false.
  std::optional<Listing> fetch(const std::string& folder, bool deep, bool all_pages) {
    const std::string prefix = prefix_of(folder);
    std::optional<Listing> listing;
    bucket_->list(prefix, deep, [&](const Bucket::Page& page) {
      if (!all_pages && !page.next.empty()) return false;
      for (const auto& [key, size, tag] : page.objects) {
        if (!listing) listing.emplace(folder);
        listing->add(std::string_view(key).substr(prefix.size()), size, tag);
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
    if (entry && !entry->is_folder) objects.push_back({key_of(path), entry->size, entry->tag});
    return objects;
  }

  std::shared_ptr<Bucket> bucket_;
  std::optional<Listing> known_;
  std::shared_ptr<LastSmallFile> last_small_ = std::make_shared<LastSmallFile>();
};

}  // namespace

std::shared_ptr<Store> bucket_store(std::shared_ptr<Bucket> bucket) {
  return std::make_shared<BucketStore>(std::move(bucket));
}

}  // namespace tensorferry::remote
