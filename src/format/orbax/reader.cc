#include "format/orbax/reader.h"

#include <algorithm>
#include <deque>
#include <unordered_map>

#include "core/error.h"
#include "core/parallel.h"
#include "core/text.h"
#include "format/ocdbt/database.h"
#include "format/orbax/aggregate.h"
#include "format/orbax/chunk_checksums.h"
#include "format/orbax/names.h"
#include "format/orbax/step.h"
#include "format/orbax/tree_metadata.h"
#include "format/sidecar.h"
#include "format/verified_file.h"
#include "format/zarr/array.h"
#include "kernel/checksum.h"
#include "store/lazy_snapshot.h"
#include "store/machine.h"
#include "view/views.h"

namespace tensorferry::orbax {
namespace {

class ItemReader {
 public:
  ItemReader(const Location& item, const std::vector<Location>& others) : item_(item) {
    pieces_.push_back({item, read_sidecar(item / kSidecarFile)});
    for (const Location& other : others) pieces_.push_back({other, read_sidecar(other / kSidecarFile)});
  }

  [[nodiscard]] const Sidecar& sidecar() const { return pieces_.front().sidecar; }

  Tree read() {
    if (item_.store->traits().is_remote && sidecar().is_complete()) read_ahead();
    if (std::optional<TreeMetadata> metadata = decode(kTreeFile, decode_tree)) {
      metadata_ = std::move(*metadata);
      take_values();
    } else if ((item_ / kAggregateFile).is_file() && !sidecar().is_complete()) {
      metadata_.leaves = read_aggregate();
    } else {
      throw damaged("{} is missing", (item_ / kTreeFile).shown());
    }

    open_arrays();
    return std::move(metadata_.leaves);
  }

  // Only stock Orbax needs this file.
  void verify_shardings() {
    if (sidecar().find(kShardingFile) != nullptr) std::ignore = take_text(kShardingFile);
  }

 private:
  // The item, or another with further chunks of the same save.
  struct Piece {
    Location folder;
    Sidecar sidecar;
    std::optional<ChunkChecksums> checksums;
  };

  // Reads the files that the sidecar lists all at once, since each costs a round trip. What is damaged is
  // left out, and is reported when its turn comes.
  void read_ahead() {
    const std::array names{kTreeFile, kStringsFile, kArrayMetadataFile, kShardingFile};
    std::array<std::optional<std::string>, names.size()> texts;
    parallel_for(names.size() + 1, names.size() + 1, [&](std::size_t i) {
      if (i < names.size()) {
        texts[i] = probe([&] { return sidecar().read(names[i], item_ / names[i], kMaxTreeFileBytes); });
      } else if (sidecar().find(ocdbt::kManifestFile) != nullptr) {
        database_ = probe([&] { return open_database(std::ranges::count(sidecar().chunks, ',') + 1); });
      }
    });
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (texts[i]) texts_[names[i]] = std::move(*texts[i]);
    }
  }

  // These two return nullopt if the item has no such file.
  std::optional<std::string> take_text(const std::string& name) {
    auto text = texts_.extract(name);
    return text ? std::move(text.mapped()) : sidecar().read(name, item_ / name, kMaxTreeFileBytes);
  }

  template <class Value>
  std::optional<Value> decode(const std::string& name, Value (*decode_text)(const std::string&)) {
    const Location file = item_ / name;
    const std::optional<std::string> text = take_text(name);
    return naming(file.shown(), [&] { return text ? std::optional(decode_text(*text)) : std::nullopt; });
  }

  [[nodiscard]] Tree read_aggregate() const {
    const Location file = item_ / kAggregateFile;
    const std::optional<Extent> extent = whole_file(file);
    if (!extent) throw damaged("{} is missing", file.shown());
    return naming(file.shown(), [&] {
      Tree tree = decode_aggregate(*extent);
      for (Leaf& leaf : tree) {
        if (leaf.kind == Leaf::Kind::kString && leaf.text.starts_with(kPlaceholder))
          leaf = {std::move(leaf.path)};
      }
      return tree;
    });
  }

  // Fills in the values that the msgpack and JSON files hold.
  void take_values() {
    std::map<Path, Leaf> aggregated;
    if (!metadata_.aggregated.empty()) {
      for (Leaf& leaf : read_aggregate()) aggregated[leaf.path] = leaf;
    }
    using Texts = std::map<std::string, std::string>;
    const Texts strings = decode(kStringsFile, decode_strings).value_or(Texts());
    const Texts generators = decode(kArrayMetadataFile, decode_key_types).value_or(Texts());
    for (Leaf& leaf : metadata_.leaves) {
      const auto value_in = [&](const auto& values, const auto& key, const char* file) {
        const auto found = values.find(key);
        if (found == values.end())
          throw damaged("{} has no value for {}", (item_ / file).shown(), printable(leaf.path));
        return found->second;
      };
      if (metadata_.aggregated.contains(leaf.path)) {
        const Leaf value = value_in(aggregated, leaf.path, kAggregateFile);
        leaf = {std::move(leaf.path), value.tensor, value.kind, value.text};
      } else if (leaf.kind == Leaf::Kind::kString) {
        leaf.text = value_in(strings, stored_name(leaf.path), kStringsFile);
      } else if (!generators.empty() && generators.contains(stored_name(leaf.path))) {
        leaf.kind = Leaf::Kind::kRandomKey;
        leaf.text = generators.at(stored_name(leaf.path));
      }
    }
  }

  void open_arrays() {
    const bool is_ocdbt = metadata_.ocdbt.value_or((item_ / ocdbt::kManifestFile).is_file());
    std::unordered_map<std::string, Leaf*> by_name;
    std::vector<std::pair<const std::string, Leaf*>*> arrays;
    for (Leaf& leaf : metadata_.leaves) {
      if (leaf.tensor || leaf.kind >= Leaf::Kind::kString) continue;
      const std::string name = stored_name(leaf.path);
      const auto [named, is_new] = by_name.try_emplace(is_ocdbt ? name : folder_of_array(item_, name), &leaf);
      if (!is_new) {
        throw advise(damaged("{}: {} and {} share the stored name {}", item_.shown(),
                             printable(named->second->path), printable(leaf.path), printable(named->first)),
                     "Orbax joins keys with dots, and saved one of the two over the other.");
      }
      arrays.push_back(&*named);
    }
    if (arrays.empty() && sidecar().find(ocdbt::kManifestFile) == nullptr) return;
    for (Piece& piece : pieces_) {
      if (sidecar().is_complete())
        piece.checksums.emplace(piece.sidecar, piece.folder / kSidecarFile, arrays.size());
    }
    if (!is_ocdbt) database_ = nullptr;
    if (is_ocdbt && !database_) database_ = open_database(std::ssize(arrays));
    // The sidecar has a checksum for each key. If the index has as many keys, and each lies inside its file,
    // then no array has to look for its chunks until it reads them.
    is_intact_ = database_ && pieces_.size() == 1 && pieces_.front().checksums &&
                 database_->intact_count() == pieces_.front().checksums->count();
    // Without OCDBT, each array's metadata is a file of its own.
    const int threads = std::max(std::min(usable_processors(), static_cast<int>(arrays.size() / 1024 + 1)),
                                 requests_in_flight(item_));
    parallel_for(arrays.size(), threads,
                 [&](std::size_t i) { arrays[i]->second->tensor = open_array(arrays[i]->first, i); });
  }

  [[nodiscard]] std::shared_ptr<const KeyValues> open_database(std::int64_t arrays) const {
    const std::int64_t inline_memory = 4 * kMiB + std::min(arrays, kMaxLeaves) * kKiB / 2;
    return joined(
        [&](const Piece& piece) { return ocdbt::open_database(piece.folder, inline_memory, piece.sidecar); });
  }

  template <class Open>
  [[nodiscard]] std::shared_ptr<const KeyValues> joined(const Open& open) const {
    if (pieces_.size() == 1) return open(pieces_.front());
    std::vector<std::shared_ptr<const KeyValues>> parts;
    std::ranges::transform(pieces_, std::back_inserter(parts), open);
    return std::make_shared<JoinedValues>(std::move(parts));
  }

  // `number` is the array's index among the item's arrays.
  [[nodiscard]] Tensor open_array(const std::string& name, std::size_t number) const try {
    std::shared_ptr<const KeyValues> values = database_;
    if (!values)
      values = joined([&](const Piece& piece) { return std::make_shared<FolderValues>(piece.folder, name); });
    zarr::Metadata metadata = zarr::decode_metadata(read_array_metadata(*values, name, number));
    zarr::Checksums crcs(sidecar().is_complete() ? metadata.chunks.size() : 0);
    for (const Piece& piece : pieces_) {
      if (piece.checksums) piece.checksums->fill(number, crcs);
    }
    return stored(zarr::open_array(std::move(values), name, std::move(metadata), metadata_.stores_every_chunk,
                                   std::move(crcs), is_intact_));
  } catch (const Error& error) {
    throw about(printable(name), error);
  }

  [[nodiscard]] std::string read_array_metadata(const KeyValues& values, const std::string& name,
                                                std::size_t number) const {
    const std::string key = zarr::key_of(name, zarr::metadata_name(metadata_.zarr3 ? 3 : 2));
    const std::optional<Extent> value = values.find(key);
    if (!value)
      throw advise(damaged("{} is missing from {}", printable(key), item_.shown()),
                   "a copy or download did not finish.");
    const Location& file = value->file->location();
    const Sidecar::File* record = sidecar().find(key);
    if (record != nullptr) record->require_size(file, value->length);
    std::string text = value->read(kMiB);
    if (record != nullptr) record->require_crc(file, crc32c(bytes_of(text)));
    const std::optional<ChunkChecksums>& checksums = pieces_.front().checksums;
    if (checksums && !checksums->has_metadata(number, text)) {
      throw advise(
          damaged("the index of {} has another dtype or shape than {} records", item_.shown(), kSidecarFile),
          "the files are from different saves.");
    }
    return text;
  }

  Location item_;
  std::deque<Piece> pieces_;  // the item comes first
  TreeMetadata metadata_;
  std::shared_ptr<const KeyValues> database_;  // null without OCDBT
  std::map<std::string, std::string> texts_;   // the files that were read ahead
  bool is_intact_ = false;
};

// A replacement changes the item's metadata, and a removal from a bucket takes the step's marker first.
std::vector<Witness> witnesses_of(const Location& item, const Location& step) {
  std::vector<Witness> witnesses;
  const auto add = [&](const Location& file) {
    const std::optional<Entry> entry = file.stat();
    if (entry && !entry->is_folder) witnesses.push_back({file.path, entry->version});
  };
  for (const char* name : {kSidecarFile, kTreeFile, kAggregateFile}) {
    if (witnesses.empty()) add(item / name);
  }
  if (!step.store->traits().renames) add(step / kCommitMarker);
  return witnesses;
}

// Returns the item's model files. We write them to a folder of the item, and people put theirs into the item,
// the step or the run.
ModelFiles model_files_of(const Sidecar& sidecar, Checkpoint& checkpoint) {
  ModelFiles files = carried_files(checkpoint.location, sidecar, checkpoint.notes);
  if (files.contains(kConfigFile)) return files;
  std::vector<Location> places{checkpoint.location, checkpoint.step_folder};
  if (checkpoint.step) places.push_back(checkpoint.step_folder.parent());
  // A trainer may keep its own settings, secrets too, under the same name.
  const auto place = std::ranges::find_if(places, [](const Location& folder) {
    const Location file = folder / kConfigFile;
    return file.is_file() && starts_like(kConfigFile, file);
  });
  if (place == places.end()) return files;
  ModelFiles theirs = find_model_files(*place);
  theirs.merge(files);
  return theirs;
}

// Spares a lazy snapshot the listing of the item's data files. Their names are those of one save alone, and
// each chunk has a checksum, so their versions need not be known.
void assume_data_files(const Checkpoint& checkpoint, const Sidecar& sidecar) {
  const std::shared_ptr<Store> live = checkpoint.location.store->live();
  if (!live || !sidecar.is_complete() || sidecar.find(ocdbt::kManifestFile) == nullptr) return;
  const std::string prefix = std::string(ocdbt::kDataFolder) + "/";
  std::map<std::string, std::int64_t> sizes;
  for (const auto& [name, file] : sidecar.files) {
    if (!name.starts_with(prefix)) continue;
    if (name.find('/', prefix.size()) != std::string::npos) return;
    sizes[name.substr(prefix.size())] = file.size;
  }
  assume_files(checkpoint.location / ocdbt::kDataFolder, sizes,
               [item = Location{live, checkpoint.location.path}, witnesses = checkpoint.witnesses] {
                 require_unchanged(item, witnesses);
               });
}

// Reads the item that `checkpoint` has as its location, and then calls `read_rest` with the item's sidecar.
// Without that function it reads only what the values depend on.
void read_item(Checkpoint& checkpoint, const std::vector<Location>& others,
               const std::function<void(const Sidecar&)>& read_rest) try {
  ItemReader reader(checkpoint.location, others);
  assume_data_files(checkpoint, reader.sidecar());
  checkpoint.tree = reader.read();
  checkpoint.provenance = reader.sidecar().model;
  checkpoint.has_checksums = !reader.sidecar().files.empty();
  if (!read_rest) return;
  reader.verify_shardings();
  read_rest(reader.sidecar());
} catch (const Error& error) {
  if (error.kind() != Error::Kind::kCancelled) require_unchanged(checkpoint.location, checkpoint.witnesses);
  throw;
}

}  // namespace

Checkpoint open_item(const Found& found, const std::vector<Location>& others) {
  // A bucket is listed once, and not asked about each file.
  const Location step = found.step_folder.snapshot(true);
  const Location item{step.store, found.item.path};
  Checkpoint checkpoint{.format = Checkpoint::Format::kOrbax,
                        .location = item,
                        .step = found.step,
                        .item = item.path == step.path ? "" : item.resolved().name(),
                        .notes = found.notes,
                        .step_folder = step,
                        .is_whole_step = !found.is_chosen,
                        .witnesses = witnesses_of(item, step)};
  read_item(checkpoint, others, [&](const Sidecar& sidecar) {
    read_step(sidecar, checkpoint);
    std::map<std::string, std::string> absent = checkpoint.step_content.handlers;
    // Where the step does not declare this item, somebody has rearranged it.
    if (!absent.contains(checkpoint.item)) absent.clear();
    for (const Item& other : list_items(step)) {
      absent.erase(other.name);
      const bool is_iterator = other.name == "iter" && checkpoint.step_content.iterators.count > 0;
      if (other.name != checkpoint.item && !is_iterator) checkpoint.other_items.push_back(other.name);
    }
    for (const auto& [name, handler] : absent)
      checkpoint.notes.push_back("the step has lost its item " +
                                 printable(checkpoint.lost_items.emplace_back(name)));
    checkpoint.scan_layers = states_scanned(checkpoint.step_content.metadata);
    checkpoint.files = model_files_of(sidecar, checkpoint);
  });
  return checkpoint;
}

Checkpoint open_tree(const Location& item) {
  return open_confirmed(item, [&] {
    const Location listed = lazy_snapshot(item).snapshot(true);
    Checkpoint checkpoint{.format = Checkpoint::Format::kOrbax,
                          .location = listed,
                          .step_folder = listed,
                          .witnesses = witnesses_of(listed, listed)};
    read_item(checkpoint, {}, {});
    return checkpoint;
  });
}

Checkpoint open_other_item(const Checkpoint& checkpoint, const std::string& item) {
  const Location& step = checkpoint.step_folder;
  return open_confirmed(step, [&] {
    Checkpoint other{.format = Checkpoint::Format::kOrbax,
                     .location = step / item,
                     .step = checkpoint.step,
                     .item = item,
                     .step_folder = step,
                     .witnesses = checkpoint.witnesses};
    read_item(other, {}, [&](const Sidecar& sidecar) { require_same_step(sidecar, step); });
    return other;
  });
}

Tree tree_under_name(const Checkpoint& checkpoint, const std::string& item) {
  Tree tree = open_other_item(checkpoint, item).tree;
  for (Leaf& leaf : tree) leaf.path.insert(leaf.path.begin(), {item});
  return tree;
}

}  // namespace tensorferry::orbax
