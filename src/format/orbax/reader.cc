#include "format/orbax/reader.h"

#include <algorithm>
#include <unordered_map>

#include "core/error.h"
#include "core/parallel.h"
#include "core/text.h"
#include "format/model_files.h"
#include "format/ocdbt/database.h"
#include "format/orbax/aggregate.h"
#include "format/orbax/step.h"
#include "format/orbax/tree_metadata.h"
#include "format/sidecar.h"
#include "format/zarr/array.h"
#include "store/machine.h"
#include "view/views.h"

namespace tensorferry::orbax {
namespace {

class ItemReader {
 public:
  ItemReader(const Location& item, const std::vector<Location>& others)
      : item_(item), others_(others), sidecar_(read_sidecar(item / kSidecarFile)) {}

  [[nodiscard]] const Sidecar& sidecar() const { return sidecar_; }

  Tree read() {
    const bool has_aggregate = (item_ / kAggregateFile).is_file();
    if (has_aggregate && !(item_ / kTreeFile).is_file()) {
      metadata_.leaves = read_aggregate();
    } else {
      metadata_ = decode(kTreeFile, decode_tree);
      take_values();
    }
    open_arrays();
    return std::move(metadata_.leaves);
  }

 private:
  template <class Decode>
  std::invoke_result_t<Decode, const std::string&> decode(const std::string& name, Decode decode_text) const {
    const Location file = item_ / name;
    const std::string text = file.read(kMaxTreeFileBytes);
    sidecar_.verify(name, file, std::ssize(text), text);
    try {
      return decode_text(text);
    } catch (const Error& error) {
      throw about(file.shown(), error);
    }
  }

  [[nodiscard]] Tree read_aggregate() const {
    const Location file = item_ / kAggregateFile;
    const std::optional<Extent> extent = whole_file(file);
    if (!extent) throw damaged("{} is missing", file.shown());
    try {
      Tree tree = decode_aggregate(*extent);
      for (Leaf& leaf : tree) {
        if (leaf.kind == Leaf::Kind::kString && leaf.text.starts_with(kPlaceholder))
          leaf = {std::move(leaf.path)};
      }
      return tree;
    } catch (const Error& error) {
      throw about(file.shown(), error);
    }
  }

  // Fills in what lies in the msgpack and JSON files.
  void take_values() {
    std::map<Path, Leaf> aggregated;
    if (!metadata_.aggregated.empty()) {
      for (Leaf& leaf : read_aggregate()) aggregated[leaf.path] = leaf;
    }
    std::map<std::string, std::string> strings;
    std::map<std::string, std::string> generators;
    if ((item_ / kStringsFile).is_file()) strings = decode(kStringsFile, decode_strings);
    if ((item_ / kArrayMetadataFile).is_file()) generators = decode(kArrayMetadataFile, decode_key_types);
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
    std::unordered_map<std::string, Leaf*> by_name;
    std::vector<std::pair<const std::string, Leaf*>*> arrays;
    for (Leaf& leaf : metadata_.leaves) {
      if (leaf.tensor || leaf.kind >= Leaf::Kind::kString) continue;
      const auto [named, is_new] = by_name.try_emplace(stored_name(leaf.path), &leaf);
      if (!is_new) {
        throw advise(damaged("{}: {} and {} share the stored name {}", item_.shown(),
                             printable(named->second->path), printable(leaf.path), printable(named->first)),
                     "Orbax joins keys with dots, and saved one of the two over the other.");
      }
      arrays.push_back(&*named);
    }
    if (arrays.empty()) return;
    if (metadata_.ocdbt.value_or((item_ / ocdbt::kManifestFile).is_file())) {
      const std::int64_t inline_memory = 4 * kMiB + std::ssize(arrays) * kKiB / 2;
      std::vector parts{ocdbt::open_database(item_, inline_memory)};
      for (const Location& other : others_) parts.push_back(ocdbt::open_database(other, inline_memory));
      values_ = std::make_shared<JoinedValues>(std::move(parts));
    } else {
      values_ = std::make_shared<FolderValues>(item_);
    }
    // Without OCDBT, each array's metadata is a file of its own.
    const int threads = std::max(std::min(usable_processors(), static_cast<int>(arrays.size() / 1024 + 1)),
                                 requests_in_flight(item_));
    parallel_for(arrays.size(), threads,
                 [&](std::size_t i) { arrays[i]->second->tensor = open_array(arrays[i]->first); });
  }

  [[nodiscard]] Tensor open_array(const std::string& name) const try {
    const std::string key = zarr::key_of(name, zarr::metadata_name(metadata_.zarr3 ? 3 : 2));
    const std::optional<Extent> value = values_->find(key);
    if (!value)
      throw advise(damaged("{} is missing from {}", printable(key), item_.shown()),
                   "a copy or download did not finish.");
    const std::string text = value->read(kMiB);
    sidecar_.verify(key, value->file->location(), std::ssize(text), text);
    return stored(zarr::open_array(values_, name, zarr::decode_metadata(text), metadata_.stores_every_chunk));
  } catch (const Error& error) {
    throw about(printable(name), error);
  }

  Location item_;
  const std::vector<Location>& others_;
  Sidecar sidecar_;
  TreeMetadata metadata_;
  std::shared_ptr<const KeyValues> values_;
};

}  // namespace

Checkpoint open_item(const Found& found, const std::vector<Location>& others) {
  // A bucket is listed once, and not asked about each file.
  const Location step = found.step_folder.snapshot(true);
  const Location item{step.store, found.item.path};
  ItemReader reader(item, others);
  Checkpoint checkpoint{.format = Checkpoint::Format::kOrbax,
                        .location = item,
                        .step = found.step,
                        .item = item.path == step.path ? "" : item.resolved().name(),
                        .tree = reader.read(),
                        .provenance = reader.sidecar().model,
                        .has_checksums = !reader.sidecar().files.empty(),
                        .notes = found.notes};
  checkpoint.beside = read_step(step, reader.sidecar());
  checkpoint.scan_layers = states_scanned(checkpoint.beside.metadata);
  // Ours are in a folder of the item. People put theirs into the item, the step or the run.
  std::vector<Location> places{item / kCarriedFolder, item, step};
  if (found.step) places.push_back(step.parent());
  const auto place =
      std::ranges::find_if(places, [](const Location& folder) { return (folder / kConfigFile).is_file(); });
  checkpoint.files = find_model_files(place == places.end() ? places.front() : *place);
  return checkpoint;
}

}  // namespace tensorferry::orbax
