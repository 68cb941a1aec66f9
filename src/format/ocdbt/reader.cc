#include <xxhash.h>

#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "core/error.h"
#include "core/text.h"
#include "format/ocdbt/constants.h"
#include "format/ocdbt/database.h"
#include "kernel/checksum.h"
#include "store/scratch.h"

namespace tensorferry::ocdbt {
namespace {

// A missing data file is reported with the tensors that need it, unless more than this many are missing.
constexpr int kMostMissing = 1 << 16;

// Keys are long and only ever looked up, so 128 bits of hash stand for each.
using KeyHash = std::pair<std::uint64_t, std::uint64_t>;

KeyHash hash_of(std::string_view key) {
  const XXH128_hash_t hash = XXH3_128bits(key.data(), key.size());
  return {hash.high64, hash.low64};
}

class Database final : public KeyValues {
 public:
  Database(const Location& folder, std::int64_t inline_memory, const Sidecar& sidecar)
      : folder_(folder), sidecar_(&sidecar), inline_values_(std::make_shared<Scratch>(inline_memory)) {
    const Location manifest_file = folder / kManifestFile;
    files_.push_back(std::make_shared<FileRef>(manifest_file, inline_values_));
    const Sidecar::File* record = sidecar.find(kManifestFile);
    const OpenFile file = record != nullptr ? recorded_file(manifest_file, *record).file->open()
                                            : OpenFile(manifest_file.open());
    Manifest manifest = naming(manifest_file.shown(), [&] { return decode_manifest(file); });
    std::vector<Child> unread;
    if (manifest.root) unread.push_back(child_at(*manifest.root, manifest.files, {}, {}, manifest.height));
    std::set<std::pair<std::size_t, std::int64_t>> seen;
    while (!unread.empty()) {
      const Child node = std::move(unread.back());
      unread.pop_back();
      if (!seen.emplace(node.where.file, node.where.offset).second)
        throw damaged("{}: its tree reaches one node twice", manifest_file.shown());
      const auto first_child = std::ssize(unread);
      read_node(node, unread);
      std::reverse(unread.begin() + first_child, unread.end());
    }
    std::ranges::sort(values_, {}, &Value::key);
    sidecar_ = nullptr;
  }

  [[nodiscard]] std::optional<Extent> find(const std::string& key) const override {
    const KeyHash hash = hash_of(key);
    const auto found = std::ranges::lower_bound(values_, hash, {}, &Value::key);
    if (found == values_.end() || found->key != hash) return std::nullopt;
    return Extent{files_[found->where.file], found->where.offset, found->where.length};
  }

  [[nodiscard]] bool is_remote() const override { return folder_.store->traits().is_remote; }

 private:
  struct Value {
    KeyHash key;
    Reference where;  // its `file` indexes files_
  };

  struct Child {
    Reference where;  // its `file` indexes files_
    std::string base_path;
    std::string key_prefix;
    int height;
  };

  std::size_t file_number(const std::string& path) {
    const auto [known, is_new] = numbers_.try_emplace(path, files_.size());
    if (is_new) {
      names_.add(path.size());
      const Location file = folder_ / path;
      const std::optional<Entry> entry = file.stat();
      const Sidecar::File* record = sidecar_->find(path);
      if (record == nullptr && sidecar_->is_complete()) {
        throw advise(damaged("the index of {} refers to {}, which {} does not list", folder_.shown(),
                             printable(path), kSidecarFile),
                     "the files are from different saves.");
      }
      files_.push_back(std::make_shared<FileRef>(
          file, entry, record != nullptr ? std::optional(record->size) : std::nullopt));
      if (!entry && ++missing_ > kMostMissing) files_.back()->require(0, 0);
    }
    return known->second;
  }

  Child child_at(const Reference& where, const std::vector<DataFile>& files, const std::string& base_path,
                 std::string key_prefix, int height) {
    const DataFile& file = files[where.file];
    names_.add(sizeof(Child) + base_path.size() + file.base_length + key_prefix.size());
    return {{file_number(base_path + file.path), where.offset, where.length},
            base_path + file.path.substr(0, file.base_length),
            std::move(key_prefix),
            height};
  }

  void read_node(const Child& node, std::vector<Child>& unread) {
    const std::shared_ptr<const FileRef> file = files_[node.where.file];
    file->require(node.where.offset, node.where.length);
    std::vector<DataFile> files;
    std::string key;
    const auto visit = [&](const Item& item) {
      key.assign(node.key_prefix).append(item.key);
      if (std::ssize(key) > kMaxKeyBytes) throw invalid("a key is past the limit of {} bytes", kMaxKeyBytes);
      totals_.bytes.add(node.key_prefix.size());
      if (node.height == 0) {
        if (!values_.empty() && key <= last_key_) throw damaged("its OCDBT keys do not ascend");
        last_key_ = key;
      }
      if (!item.reference) {
        values_.push_back({hash_of(key), {0, inline_values_->entry().size, std::ssize(item.value)}});
        inline_values_->append(bytes_of(item.value));
      } else if (node.height == 0) {
        const std::size_t number = file_number(node.base_path + files[item.reference->file].path);
        values_.push_back({hash_of(key), {number, item.reference->offset, item.reference->length}});
      } else {
        key.resize(node.key_prefix.size() + item.common_prefix);
        unread.push_back(child_at(*item.reference, files, node.base_path, key, node.height - 1));
      }
    };
    naming(file->location().shown(),
           [&] { decode_node(file->open(), node.where, node.height, totals_, files, visit); });
  }

  Location folder_;
  const Sidecar* sidecar_;  // valid only while the tree is read
  std::shared_ptr<Scratch> inline_values_;
  std::vector<std::shared_ptr<const FileRef>> files_;  // the first stands for the inline values
  std::map<std::string, std::size_t> numbers_;
  std::deque<Value> values_;
  std::string last_key_;
  Quota names_ = name_quota();
  Totals totals_;
  int missing_ = 0;
};

}  // namespace

std::shared_ptr<const KeyValues> open_database(const Location& folder, std::int64_t inline_memory,
                                               const Sidecar& sidecar) {
  return std::make_shared<Database>(folder, inline_memory, sidecar);
}

}  // namespace tensorferry::ocdbt
