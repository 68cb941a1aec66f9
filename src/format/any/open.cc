#include "format/any/open.h"

#include <algorithm>

#include "core/error.h"
#include "core/knowledge.h"
#include "core/text.h"
#include "format/orbax/reader.h"
#include "format/safetensors/reader.h"
#include "format/sidecar.h"
#include "format/tensorstore/reader.h"
#include "store/lazy_snapshot.h"
#include "store/staging.h"

namespace tensorferry {
namespace {

enum class Purpose : std::uint8_t { kAny, kCheck, kRestore };

bool has_file(const std::vector<Entry>& entries, bool (*matches)(std::string_view)) {
  return std::ranges::any_of(entries,
                             [&](const Entry& entry) { return !entry.is_folder && matches(entry.name); });
}

// Returns the Error for a folder whose leftover sidecar shows that it did hold weights, or nullopt.
std::optional<Error> lost_weights(const Location& folder, const std::vector<Entry>& entries) {
  for (const Entry& entry : entries) {
    if (entry.name != kSidecarFile && entry.name != safetensors::sidecar_beside(safetensors::kAdapterFile))
      continue;
    for (const auto& [name, record] : read_sidecar(folder / entry.name).files) {
      if (!name.ends_with(safetensors::kSuffix) && name != orbax::kTreeFile) continue;
      return advise(damaged("{} is missing", (folder / name).shown()), "a copy or download did not finish.");
    }
  }
  return std::nullopt;
}

Error no_checkpoint(const Location& folder, const std::vector<Entry>& entries) {
  const Error error = invalid("{} holds no safetensors files and no Orbax checkpoint", folder.shown());
  const auto is_pickle = [](std::string_view name) {
    return name.ends_with(".bin") || name.ends_with(".pth") || name.ends_with(".pt");
  };
  if (has_file(entries, is_pickle)) {
    return advise(
        error, "its weights are PyTorch pickles, which can run code and are not read.",
        "download the safetensors files, or save the model again with transformers' save_pretrained");
  }
  if (const std::optional<Error> lost = lost_weights(folder, entries)) return *lost;
  if (has_file(entries, is_model_file)) return advise(error, "the weights were not downloaded.");
  std::vector<std::string> inner;
  for (const Entry& entry : entries) {
    if (entry.is_folder) inner.push_back(entry.name);
  }
  return inner.empty() ? error : advise(error, {}, "give the path of a folder further in: " + listed(inner));
}

Error absent(const Location& where) {
  Error error = invalid("{} does not exist", where.shown());
  const bool is_hub_name = std::ranges::count(where.path, '/') == 1 && stays_inside(where.path);
  if (!is_hub_name || where.parent().stat()) return error;
  return advise(error, {}, "for a model on the Hub, write hf://" + where.shown());
}

bool is_temporary(const Location& where) {
  return where.resolved().path.find(kUnfinishedSuffix) != std::string::npos;
}

Error unfinished(const Location& where) {
  return advise(invalid("{} is unfinished", where.shown()),
                "a conversion was interrupted, or is still running.");
}

// Returns the snapshot of the revision `main`, if `folder` is a model in the Hub's cache.
std::optional<Location> main_snapshot(const Location& folder) {
  const Location ref = folder / "refs" / "main";
  if (!ref.is_file() || !(folder / "snapshots").is_folder()) return std::nullopt;
  const std::string revision = split(ref.read(kKiB), '\n').front();
  for (const Entry& entry : (folder / "snapshots").list()) {
    if (entry.name == revision) return folder / "snapshots" / revision;
  }
  return std::nullopt;
}

Checkpoint open_any(const Location& given, const Selection& selection, Purpose purpose) {
  const Location where = given.snapshot(false);
  const std::optional<Entry> entry = where.stat();
  if (!entry) throw absent(where);
  if (entry->name == kConfigFile || entry->name == orbax::kTreeFile)
    return open_any(where.parent(), selection, purpose);
  if (const std::optional<Location> snapshot = entry->is_folder ? main_snapshot(where) : std::nullopt)
    return open_any(*snapshot, selection, purpose);
  const std::vector<Entry> entries = entry->is_folder ? where.list() : std::vector<Entry>();
  const bool has_selection = selection.step || !selection.item.empty();
  if (entry->is_folder &&
      (has_selection || !has_file(entries, safetensors::is_weights_file) || orbax::is_item(where))) {
    if (auto arrays = tensorstore::open_marked(where, entries, selection)) return std::move(*arrays);
    const auto unmarked = purpose == Purpose::kCheck ? orbax::Unmarked::kOpen : orbax::Unmarked::kRefuse;
    if (std::optional<orbax::Found> found = orbax::find_item(where, selection, unmarked)) {
      found->is_chosen = !selection.item.empty() || found->item.path == where.path;
      if (purpose == Purpose::kRestore) found->step_folder = lazy_snapshot(found->step_folder);
      return orbax::open_item(*found);
    }
    if (is_flagged(where) || is_temporary(where)) throw unfinished(where);
    if (!has_file(entries, safetensors::is_weights_file)) {
      if (auto arrays = tensorstore::open_unmarked(where, selection)) return std::move(*arrays);
      throw no_checkpoint(where, entries);
    }
  }
  if (has_selection) {
    throw advise(
        invalid("{} is safetensors, which has no steps or items to choose from", where.shown()), {},
        "to choose a step of another input, such as an adapter, name its folder: RUN/checkpoints/STEP");
  }
  if (is_temporary(where) || is_flagged(entry->is_folder ? where : where.parent())) throw unfinished(where);
  return entry->is_folder ? safetensors::open_folder(where) : safetensors::open_file(where);
}

// Adds what the names and the sizes of a folder's files show to the error of opening it.
Error explained_by_files(const Error& error, const Location& where) {
  if (!is_about_input(error) || !where.is_folder()) return error;
  Evidence evidence;
  const bool is_damage = error.kind() == Error::Kind::kDamaged && !where.store->traits().is_remote;
  for (const Entry& entry : is_damage ? where.list_files() : where.list()) {
    evidence.files.push_back(entry.name);
    const bool may_matter = is_damage && !entry.name.starts_with('.') && !is_model_file(entry.name);
    if (!may_matter || entry.size > kMaxPointerBytes || !holds_lfs_pointer(where / entry.name)) continue;
    const Error pointer = lfs_pointer_error((where / entry.name).shown());
    if (error.fix() != pointer.fix())
      return {error.kind(), error.problem(), pointer.problem() + ".", pointer.fix()};
  }
  return with_known_cause(error, evidence);
}

Checkpoint open_explained(const Location& where, const Selection& selection, Purpose purpose) try {
  return open_confirmed(where, [&] { return open_any(where, selection, purpose); });
} catch (const Error& error) {
  throw explained_by_files(error, where);
}

}  // namespace

Checkpoint open_checkpoint(const Location& where, const Selection& selection) {
  return open_explained(where, selection, Purpose::kAny);
}

Checkpoint open_to_check(const Location& where, const Selection& selection) {
  return open_explained(where, selection, Purpose::kCheck);
}

Checkpoint open_to_restore(const Location& where, const Selection& selection) {
  return open_explained(where, selection, Purpose::kRestore);
}

bool holds_safetensors(const Location& where) {
  return where.is_folder() ? has_file(where.list(), safetensors::is_weights_file) : where.is_file();
}

}  // namespace tensorferry
