#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <deque>
#include <map>
#include <random>
#include <set>

#include "core/error.h"
#include "core/parallel.h"
#include "core/text.h"
#include "format/ocdbt/constants.h"
#include "format/ocdbt/database.h"
#include "kernel/checksum.h"
#include "store/scratch.h"

namespace tensorferry::ocdbt {
namespace {

// A missing data file is reported with the tensors that need it, unless more than this many are missing.
constexpr int kMostMissing = 1 << 16;

// Remote nodes are downloaded this much at a time. A larger one goes to a temporary file.
constexpr std::int64_t kNodeBatchBytes = 8 * kMiB;
// Nodes that follow each other in a file share a request up to this length.
constexpr std::int64_t kNodeRequestBytes = 2 * kMiB;

// Keys are long and only ever looked up, so 128 bits of hash stand for each. The seed is not known
// beforehand, so no file can crowd one place of the table.
using KeyHash = std::pair<std::uint64_t, std::uint64_t>;

KeyHash hash_of(std::string_view key) {
  static const std::uint64_t seed = std::random_device()();
  const XXH128_hash_t hash = XXH3_128bits_withSeed(key.data(), key.size(), seed);
  return {hash.high64, hash.low64};
}

// A range of a remote file that has been downloaded, since decoding passes over a node several times.
class DownloadedRange final : public InputFile {
 public:
  DownloadedRange(const InputFile& file, std::int64_t offset, std::int64_t length)
      : entry_(file.entry()), start_(offset), bytes_(kNodeBatchBytes) {
    const std::unique_ptr<InputFile> stream = file.stream(offset, length);
    std::vector<std::byte> piece;
    for (std::int64_t done = 0; done < length; done += std::ssize(piece)) {
      piece.resize(std::min(length - done, 256 * kKiB));
      (stream ? *stream : file).read(offset + done, piece);
      bytes_.append(piece);
    }
  }

  [[nodiscard]] const Entry& entry() const override { return entry_; }
  void read(std::int64_t offset, MutableBytes out) const override { bytes_.read(offset - start_, out); }

 private:
  Entry entry_;
  std::int64_t start_;
  Scratch bytes_;
};

class Database final : public KeyValues {
 public:
  Database(const Location& folder, std::int64_t inline_memory, const Sidecar& sidecar,
           const KeyVisitor& on_key)
      : folder_(folder), sidecar_(&sidecar), inline_values_(std::make_shared<Scratch>(inline_memory)) {
    const Location manifest_file = folder / kManifestFile;
    files_.push_back(std::make_shared<FileRef>(manifest_file, inline_values_));
    const Sidecar::File* record = sidecar.find(kManifestFile);
    OpenFile file = record != nullptr ? recorded_file(manifest_file, *record).file->open()
                                      : OpenFile(manifest_file.open());
    if (is_remote() && file->entry().size <= kNodeBatchBytes)
      file = std::make_shared<DownloadedRange>(*file, 0, file->entry().size);
    Manifest manifest = naming(manifest_file.shown(), [&] { return decode_manifest(file); });
    std::vector<Child> unread;
    if (manifest.root) unread.push_back(child_at(*manifest.root, manifest.files, {}, {}, manifest.height));
    std::set<std::pair<std::size_t, std::int64_t>> seen;
    while (!unread.empty()) {
      if (is_remote() && !unread.back().downloaded) download_next(unread);
      const Child node = std::move(unread.back());
      unread.pop_back();
      if (!seen.emplace(node.where.file, node.where.offset).second)
        throw damaged("{}: its tree reaches one node twice", manifest_file.shown());
      const auto first_child = std::ssize(unread);
      read_node(node, unread, on_key);
      std::reverse(unread.begin() + first_child, unread.end());
    }
    build_table();
    sidecar_ = nullptr;
  }

  [[nodiscard]] std::optional<Extent> find(const std::string& key) const override {
    const KeyHash hash = hash_of(key);
    for (std::size_t slot = first_slot(hash); table_[slot] != 0; slot = next_slot(slot)) {
      const auto& [found, where] = values_[table_[slot] - 1];
      if (found == hash) return Extent{files_[where.file], where.offset, where.length};
    }
    return std::nullopt;
  }

  [[nodiscard]] std::optional<std::int64_t> intact_count() const override {
    const auto is_there = [&](const Value& value) {
      return files_[value.where.file]->has(value.where.offset, value.where.length);
    };
    return std::ranges::all_of(values_, is_there) ? std::optional(std::ssize(values_)) : std::nullopt;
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
    OpenFile downloaded;
  };

  [[nodiscard]] std::size_t first_slot(const KeyHash& hash) const { return hash.first & (table_.size() - 1); }
  [[nodiscard]] std::size_t next_slot(std::size_t slot) const { return (slot + 1) & (table_.size() - 1); }

  void build_table() {
    table_.resize(std::bit_ceil(values_.size() * 5 / 4 + 1));
    std::uint32_t number = 0;
    for (const Value& value : values_) {
      std::size_t slot = first_slot(value.key);
      while (table_[slot] != 0) slot = next_slot(slot);
      table_[slot] = ++number;
    }
  }

  // Downloads the nodes that are read next, which are the last of `unread`, side by side. It stops at one
  // that its file lacks, which reading then reports.
  void download_next(std::vector<Child>& unread) const {
    struct Request {
      Reference where;
      std::vector<Child*> nodes;
    };
    std::vector<Request> requests;
    std::int64_t bytes = 0;
    for (auto node = unread.rbegin(); node != unread.rend() && !node->downloaded; ++node) {
      const auto [file, offset, length] = node->where;
      if (!files_[file]->has(offset, length) || (bytes > 0 && length > kNodeBatchBytes - bytes)) break;
      bytes += length + kKiB;
      const Reference* last = requests.empty() ? nullptr : &requests.back().where;
      if (last == nullptr || last->file != file || last->offset + last->length != offset ||
          last->length + length > kNodeRequestBytes)
        requests.push_back({{file, offset, 0}});
      requests.back().where.length += length;
      requests.back().nodes.push_back(&*node);
    }
    parallel_for(requests.size(), requests_in_flight(folder_), [&](std::size_t i) {
      const Reference& where = requests[i].where;
      const OpenFile range =
          std::make_shared<DownloadedRange>(*files_[where.file]->open(), where.offset, where.length);
      for (Child* node : requests[i].nodes) node->downloaded = range;
    });
  }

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

  void read_node(const Child& node, std::vector<Child>& unread, const KeyVisitor& on_key) {
    const std::shared_ptr<const FileRef> file = files_[node.where.file];
    file->require(node.where.offset, node.where.length);
    std::vector<DataFile> files;
    std::vector<std::size_t> numbers;  // of `files` in files_, or 0 until one is needed
    std::string key;
    const auto visit = [&](const Item& item) {
      key.assign(node.key_prefix).append(item.key);
      if (std::ssize(key) > kMaxKeyBytes) throw invalid("a key is past the limit of {} bytes", kMaxKeyBytes);
      totals_.bytes.add(node.key_prefix.size());
      if (node.height == 0) {
        if (!values_.empty() && key <= last_key_) throw damaged("its OCDBT keys do not ascend");
        last_key_ = key;
        if (on_key) on_key(key);
      }
      if (!item.reference) {
        values_.push_back({hash_of(key), {0, inline_values_->entry().size, std::ssize(item.value)}});
        inline_values_->append(bytes_of(item.value));
      } else if (node.height == 0) {
        numbers.resize(files.size());
        std::size_t& number = numbers[item.reference->file];
        if (number == 0) number = file_number(node.base_path + files[item.reference->file].path);
        values_.push_back({hash_of(key), {number, item.reference->offset, item.reference->length}});
      } else {
        key.resize(node.key_prefix.size() + item.common_prefix);
        unread.push_back(child_at(*item.reference, files, node.base_path, key, node.height - 1));
      }
    };
    naming(file->location().shown(), [&] {
      decode_node(node.downloaded ? node.downloaded : file->open(), node.where, node.height, totals_, files,
                  visit);
    });
  }

  Location folder_;
  const Sidecar* sidecar_;  // valid only while the tree is read
  std::shared_ptr<Scratch> inline_values_;
  std::vector<std::shared_ptr<const FileRef>> files_;  // the first stands for the inline values
  std::map<std::string, std::size_t> numbers_;
  std::deque<Value> values_;
  std::vector<std::uint32_t> table_;  // a hash table of the places in values_, counted from 1
  std::string last_key_;
  Quota names_ = name_quota();
  Totals totals_;
  int missing_ = 0;
};

}  // namespace

std::shared_ptr<const KeyValues> open_database(const Location& folder, std::int64_t inline_memory,
                                               const Sidecar& sidecar, const KeyVisitor& on_key) {
  return std::make_shared<Database>(folder, inline_memory, sidecar, on_key);
}

}  // namespace tensorferry::ocdbt
