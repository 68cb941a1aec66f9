#include "destination/own_files.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "format/any/open.h"
#include "format/model_files.h"
#include "format/ocdbt/database.h"
#include "format/orbax/steps.h"
#include "format/safetensors/header.h"
#include "format/safetensors/reader.h"
#include "format/sidecar.h"
#include "format/zarr/metadata.h"
#include "store/extent.h"

namespace tensorferry {
namespace {

bool is_safetensors(const Location& file) {
  return unless_damaged([&] {
    const std::optional<Extent> all = whole_file(file);
    if (!all) return false;
    const std::string start = Extent{all->file, 0, std::min<std::int64_t>(all->length, 32)}.read(32);
    return safetensors::head_size(start, all->length) > 0 && start[safetensors::kLengthBytes] == '{';
  });
}

// Gathers the names, relative to the destination, that belong to the checkpoint there.
class Claims {
 public:
  Claims(const Destination& destination, const std::vector<Entry>& files, bool is_step = false)
      : base_(destination.base()), files_(files) {
    const std::string name = destination.place.name();
    if (destination.kind == Destination::Kind::kFile) {
      names_.insert(safetensors::sidecar_beside(name));
      if (is_safetensors(destination.place)) names_.insert(name);
    } else if (is_step ||
               has_any({orbax::kTreeFile, orbax::kStepFile, orbax::kAggregateFile, ocdbt::kManifestFile},
                       "")) {
      add_step("");
    } else if (!add_model()) {
      // A run with any other step than 0 is somebody's training.
      add_step(any_below("0/") ? "0/" : "");
    }
  }

  [[nodiscard]] bool covers(const std::string& name) const {
    for (std::size_t slash = name.find('/'); slash != std::string::npos; slash = name.find('/', slash + 1)) {
      if (folders_.contains(name.substr(0, slash + 1))) return true;
    }
    // A link that stands in a folder's place is removed as a link.
    return names_.contains(name) || folders_.contains(name + "/");
  }

  // Returns whether `name` is a data file that an attempt wrote after it had lost the destination.
  [[nodiscard]] bool is_stray(const std::string& name) const {
    return is_named_by_id(name) && data_folders_.contains(name.substr(0, name.rfind('/') + 1));
  }

 private:
  [[nodiscard]] std::span<const Entry> below(const std::string& prefix) const {
    const auto first = std::ranges::lower_bound(files_, prefix, {}, &Entry::name);
    return {first, std::find_if(first, files_.end(),
                                [&](const Entry& file) { return !file.name.starts_with(prefix); })};
  }

  [[nodiscard]] bool any_below(const std::string& prefix) const { return !below(prefix).empty(); }

  [[nodiscard]] bool has(const std::string& name) const {
    return std::ranges::binary_search(files_, name, {}, &Entry::name);
  }

  [[nodiscard]] bool has_any(std::initializer_list<std::string_view> names, const std::string& prefix) const {
    return std::ranges::any_of(names, [&](std::string_view name) { return has(prefix + std::string(name)); });
  }

  [[nodiscard]] Location folder_at(const std::string& prefix) const {
    return prefix.empty() ? base_ : base_ / prefix.substr(0, prefix.size() - 1);
  }

  [[nodiscard]] Sidecar sidecar_at(const std::string& prefix) const {
    const auto read = [&] { return std::optional(read_sidecar(base_ / (prefix + kSidecarFile))); };
    return unless_damaged(read).value_or(Sidecar{.version = 0});
  }

  void add_names(std::initializer_list<std::string_view> names, const std::string& prefix) {
    for (const std::string_view name : names) names_.insert(prefix + std::string(name));
  }

  void add_step(const std::string& step) {
    const Location folder = folder_at(step);
    add_names({orbax::kStepFile, kCommitMarker, "orbax.checkpoint"}, step);
    if (orbax::is_item(folder)) return add_tree(step, step);
    const std::optional<std::set<std::string>> declared = orbax::declared_items(folder);
    std::vector<std::string> other_items;
    std::set<std::string> items = declared.value_or(std::set<std::string>());
    for (const orbax::Item& item : orbax::list_items(folder)) {
      // A folder with a step's metadata of its own was saved by itself.
      const bool is_usual = orbax::is_main_item_name(item.name) || orbax::is_side_item_name(item.name);
      const bool is_own = declared                       ? item.name == "metrics"
                          : has(step + orbax::kStepFile) ? !has(step + item.name + "/" + orbax::kStepFile)
                                                         : is_usual;
      if (is_own) items.insert(item.name);
    }
    for (const std::string& item : items) {
      if (!stays_inside(item)) continue;
      const std::string prefix = step + item + "/";
      const bool is_tree =
          has_any({orbax::kTreeFile, orbax::kAggregateFile, ocdbt::kManifestFile, kSidecarFile}, prefix);
      if (is_tree) {
        add_tree(prefix, step);
      } else if (declared && declared->contains(item)) {
        other_items.push_back(prefix);
      } else {
        add_handler_files(prefix);
      }
    }
    for (const std::string& prefix : other_items) {
      const auto recorded = names_.lower_bound(prefix);
      if (recorded == names_.end() || !recorded->starts_with(prefix)) folders_.insert(prefix);
      names_.insert(prefix + kCommitMarker);
    }
  }

  void add_handler_files(const std::string& folder) {
    for (const Entry& file : below(folder)) {
      if (orbax::is_handler_file(file.name.substr(folder.size()))) names_.insert(file.name);
    }
  }

  void add_tree(const std::string& item, const std::string& step) {
    const Sidecar sidecar = sidecar_at(item);
    add_names({kSidecarFile, kCommitMarker}, item);
    data_folders_.insert(item + "d/");
    for (const auto& [name, record] : sidecar.files) {
      const std::string full = name.starts_with(kInStep) ? step + name.substr(kInStep.size()) : item + name;
      names_.insert(full);
      add_if_array(full, item);
    }
    if (sidecar.is_complete()) return;
    add_names({orbax::kTreeFile, orbax::kStepFile, orbax::kShardingFile, orbax::kStringsFile,
               orbax::kAggregateFile, ocdbt::kManifestFile},
              item);
    for (const char* folder : {"iter/", "metadata/", "metrics/"}) add_handler_files(item + folder);
    // A sidecar that can be read lists the model files that we carried.
    if (has(item + kSidecarFile) && sidecar.version == 0) folders_.insert(item + kCarriedFolder + "/");
    for (const Entry& file : below(item)) {
      const std::string inner = file.name.substr(item.size(), file.name.find('/', item.size()) - item.size());
      if (is_among(inner, {"d", "array_metadatas", "descriptor"}) || inner.starts_with("ocdbt.process_"))
        folders_.insert(item + inner + "/");
      add_if_array(file.name, item);
    }
  }

  // Without OCDBT, an array is a folder with its metadata and its chunks.
  void add_if_array(const std::string& name, const std::string& item) {
    const std::string folder = name.substr(0, name.rfind('/') + 1);
    const std::string_view last = std::string_view(name).substr(folder.size());
    if (!folder.starts_with(item) || !is_among(last, {zarr::metadata_name(2), zarr::metadata_name(3)}))
      return;
    names_.insert(name);
    for (const Entry& file : below(folder)) {
      const std::string_view key = std::string_view(file.name).substr(folder.size());
      if (key.find_first_not_of("0123456789./", key.starts_with('c') ? 1 : 0) == std::string_view::npos)
        names_.insert(file.name);
    }
  }

  // Claims the one set of weights that transformers or PEFT would load. Returns false if there is none.
  bool add_weights() {
    for (const std::string stem : {"model", "adapter_model"}) {
      const std::string single = stem + std::string(safetensors::kSuffix);
      std::string series;
      for (const Entry& file : has(single) ? std::span<const Entry>() : below(stem + "-")) {
        const std::size_t of = file.name.find_first_not_of("0123456789", stem.size() + 1);
        const std::string ending = of == std::string::npos ? "" : file.name.substr(of);
        if (!ending.starts_with("-of-") || !ending.ends_with(safetensors::kSuffix)) continue;
        if (series.empty()) series = ending;
        if (ending == series) names_.insert(file.name);
      }
      if (series.empty() && !has(single)) continue;
      add_names({single, stem + std::string(safetensors::kIndexSuffix), safetensors::sidecar_beside(single)},
                "");
      return true;
    }
    return false;
  }

  bool add_model() {
    const bool is_ours = has(kSidecarFile) || has(safetensors::sidecar_beside(safetensors::kAdapterFile));
    if (!add_weights() && !is_ours) return false;
    names_.insert(kSidecarFile);
    bool is_listed = false;
    for (const std::string& name :
         {std::string(kSidecarFile), safetensors::sidecar_beside(safetensors::kAdapterFile)}) {
      const Sidecar sidecar = unless_damaged([&] { return read_sidecar(base_ / name); });
      for (const auto& file : sidecar.files) names_.insert(file.first);
      is_listed = is_listed || (sidecar.is_complete() && !sidecar.files.empty());
    }
    if (is_listed) return true;
    if (has(safetensors::kAdapterFile) && names_.contains(safetensors::kAdapterFile))
      names_.insert(kAdapterConfigFile);
    const bool has_config = has_any({kConfigFile, kAdapterConfigFile}, "");
    for (const std::string prefix : {"", "huggingface/"}) {
      // Code in a folder that we did not write may be the user's own.
      for (const auto& [name, file] :
           has_config || is_ours ? find_model_files(folder_at(prefix)) : ModelFiles()) {
        if (is_ours || !name.ends_with(".py")) names_.insert(prefix + name);
      }
    }
    if (!has_config) return true;
    // A download brings these. We write no model card, so one beside our sidecar is the user's.
    names_.insert(".gitattributes");
    folders_.insert(".cache/huggingface/");
    if (!is_ours) names_.insert("README.md");
    return true;
  }

  const Location base_;
  const std::vector<Entry>& files_;
  std::set<std::string> names_;
  std::set<std::string> folders_;  // each ends in a slash, and stands for all below it
  std::set<std::string> data_folders_;
};

// Returns the files of the checkpoint at `destination`. One that does not open was never committed and has
// none, however much it looks like a checkpoint.
std::set<std::string> files_in_use(const Destination& destination) {
  const std::vector<Entry> files = occupants(destination);
  std::set<std::string> names;
  if (files.empty() || !unless_damaged([&] { return !open_checkpoint(destination.place).tree.empty(); }))
    return names;
  const Claims claims(destination, files);
  for (const Entry& file : files) {
    if (claims.covers(file.name)) names.insert(file.name);
  }
  return names;
}

SortedFiles sort_by_claims(const Destination& destination, std::vector<Entry> files, bool is_step) {
  SortedFiles sorted;
  if (files.empty()) return sorted;
  Destination listed = destination;
  if (destination.kind == Destination::Kind::kFolder) listed.place = destination.place.snapshot(false);
  const Claims claims(listed, files, is_step);
  for (Entry& file : files)
    (claims.covers(file.name) || claims.is_stray(file.name) ? sorted.own : sorted.others)
        .push_back(std::move(file));
  return sorted;
}

}  // namespace

SortedFiles sort_files(const Destination& destination, std::vector<Entry> files) {
  return sort_by_claims(destination, std::move(files), false);
}

SortedFiles sort_step_files(const Destination& step, std::vector<Entry> files) {
  return sort_by_claims(step, std::move(files), true);
}

std::optional<std::string> first_foreign_file(const Location& folder) {
  std::optional<std::string> foreign;
  for (const Entry& entry : folder.list()) {
    const std::string& name = entry.name;
    const bool may_be_of_a_checkpoint =
        name.starts_with(kUnfinishedSuffix) || safetensors::is_weights_file(name) ||
        name.ends_with(kSidecarFile) ||
        is_among(name, {orbax::kTreeFile, orbax::kStepFile, orbax::kAggregateFile, ocdbt::kManifestFile}) ||
        (entry.is_folder && orbax::is_main_item_name(name));
    if (may_be_of_a_checkpoint) return std::nullopt;
    if (!foreign && name != "0" && name != kLostAndFound) foreign = name;
  }
  return foreign;
}

Destination destination_at(const Location& place, Destination::Kind kind) {
  return {place, kind, {}, [place, kind] { return files_in_use({place, kind}); }};
}

}  // namespace tensorferry
