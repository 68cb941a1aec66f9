#include "ops/replaceable.h"

#include <algorithm>

#include "format/model_files.h"
#include "format/ocdbt/database.h"
#include "format/orbax/folders.h"
#include "format/orbax/tree_metadata.h"
#include "format/safetensors/header.h"
#include "format/safetensors/reader.h"
#include "format/sidecar.h"
#include "format/zarr/metadata.h"
#include "store/extent.h"
#include "store/staging.h"

namespace tensorferry {
namespace {

using Words = std::initializer_list<std::string_view>;

bool is_among(std::string_view name, Words words) { return std::ranges::count(words, name) > 0; }

bool starts_with_any(std::string_view name, Words words) {
  return std::ranges::any_of(words, [&](std::string_view word) { return name.starts_with(word); });
}

bool is_safetensors(const Location& file) try {
  const std::optional<Extent> all = whole_file(file);
  if (!all) return false;
  const std::string start = Extent{all->file, 0, std::min<std::int64_t>(all->length, 32)}.read(32);
  return safetensors::head_size(start, all->length) > 0 && start[safetensors::kLengthBytes] == '{';
} catch (const Error&) {
  return false;
}

// `is_ours` if we wrote the folder. Then it had no README, and its code was copied from elsewhere.
bool belongs_to_model(const Entry& entry, bool is_ours) {
  const std::string& name = entry.name;
  if (entry.is_folder) return is_among(name, {kCarriedFolder, kTemplateFolder, ".cache"});
  if (safetensors::is_weights_file(name)) return starts_with_any(name, {"model", "adapter_model"});
  if (name.ends_with(".py") || name.ends_with("_config.json")) {
    return (is_ours || !name.ends_with(".py")) &&
           starts_with_any(name, {"adapter_", "configuration_", "generation_", "image_processing_",
                                  "modeling_", "preprocessor_", "process", "tokeniz", "video_"});
  }
  return is_model_file(name) || name.ends_with(kSidecarFile) || name == ".gitattributes" ||
         (name == "README.md" && !is_ours);
}

bool belongs_to_orbax(const Location& folder, const Entry& entry) {
  const std::string& name = entry.name;
  if (name.find(kUnfinishedSuffix) != std::string::npos) return true;
  if (!entry.is_folder) {
    return is_among(
        name, {orbax::kTreeFile, orbax::kStepFile, orbax::kShardingFile, orbax::kStringsFile,
               orbax::kAggregateFile, "orbax.checkpoint", ocdbt::kManifestFile, kCommitMarker, kSidecarFile});
  }
  return is_among(name, {"d", "array_metadatas", "iter", "metadata", "metrics", kCarriedFolder}) ||
         name.starts_with("ocdbt.process_") || (folder / name / zarr::metadata_name(2)).is_file() ||
         (folder / name / zarr::metadata_name(3)).is_file();
}

// A conversion writes the one step 0. A run with any other is somebody's training.
std::optional<std::string> stranger_in_orbax(const Location& folder, bool is_run) {
  for (const Entry& entry : folder.list()) {
    if (belongs_to_orbax(folder, entry)) continue;
    const Location inner = folder / entry.name;
    if (!entry.is_folder || !(is_run ? entry.name == "0" : orbax::is_item(inner))) return entry.name;
    if (const auto stranger = stranger_in_orbax(inner, false)) return entry.name + "/" + *stranger;
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> stranger_in(const Location& where, const ModelFiles& carried) {
  if (!where.is_folder()) return is_safetensors(where) ? std::nullopt : std::optional(where.name());
  const Location folder = where.snapshot(false);
  if (holds_safetensors(folder)) {
    const bool is_ours = (folder / kSidecarFile).is_file();
    for (const Entry& entry : folder.list()) {
      if (!belongs_to_model(entry, is_ours) && !(is_ours && carried.contains(entry.name))) return entry.name;
    }
    return std::nullopt;
  }
  const bool is_run = !(folder / orbax::kTreeFile).is_file() && !(folder / orbax::kStepFile).is_file();
  std::optional<std::string> stranger = stranger_in_orbax(folder, is_run);
  const bool has_step = !is_run || ((folder / "0").is_folder() && orbax::is_step(folder / "0"));
  return stranger || has_step ? stranger : where.name();
}

}  // namespace tensorferry
