#include "ops/destination.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "format/model_files.h"
#include "format/orbax/folders.h"
#include "format/orbax/tree_metadata.h"
#include "format/safetensors/header.h"
#include "format/safetensors/reader.h"
#include "format/sidecar.h"
#include "store/extent.h"
#include "store/staging.h"

namespace tensorferry {
namespace {

bool is_within(const Location& inner, const Location& outer) {
  // A URL tells its store, and each use of one gets a store of its own.
  const bool same_store = inner.store == outer.store || inner.store->traits().is_remote;
  return same_store && (inner.resolved().path + "/").starts_with(outer.resolved().path + "/");
}

// The source's files may be links, as they are in the Hub's cache.
bool holds_source(const Location& destination, const Checkpoint& source) {
  if (is_within(source.location, destination)) return true;
  if (source.format == Checkpoint::Format::kOrbax && is_within(destination, source.location)) return true;
  return source.location.is_folder() && std::ranges::any_of(source.location.list(), [&](const Entry& entry) {
           return !entry.is_folder && is_within(source.location / entry.name, destination);
         });
}

bool is_safetensors(const Location& file) try {
  const std::optional<Extent> all = whole_file(file);
  if (!all) return false;
  const std::string start = Extent{all->file, 0, std::min<std::int64_t>(all->length, 32)}.read(32);
  return safetensors::head_size(start, all->length) > 0 && start[safetensors::kLengthBytes] == '{';
} catch (const Error&) {
  return false;
}

// Whether `where` is a checkpoint, whole or not, and holds nothing else that would be lost with it.
bool is_only_checkpoint(const Location& where) {
  if (!where.is_folder()) return is_safetensors(where);
  const std::vector<Entry> entries = where.list();
  if (holds_safetensors(where)) {
    // Code is carried with a model, but in a folder that we did not write it may be someone's only copy.
    const bool is_ours = (where / kSidecarFile).is_file();
    return std::ranges::all_of(entries, [&](const Entry& entry) {
      const std::string& name = entry.name;
      if (entry.is_folder) return name == kCarriedFolder || name == kTemplateFolder || name == ".cache";
      return safetensors::is_weights_file(name) || name.ends_with(kSidecarFile) ||
             (is_model_file(name) && (is_ours || !name.ends_with(".py"))) || name == "README.md" ||
             name == ".gitattributes";
    });
  }
  if ((where / orbax::kTreeFile).is_file() || (where / orbax::kStepFile).is_file()) return true;
  const auto is_step = [&](const Entry& entry) {
    return entry.is_folder && orbax::step_number(entry.name) && orbax::is_step(where / entry.name);
  };
  return std::ranges::any_of(entries, is_step) && std::ranges::all_of(entries, [&](const Entry& entry) {
           return is_step(entry) || entry.name == "metadata" ||
                  entry.name.find(kUnfinishedSuffix) != std::string::npos;
         });
}

}  // namespace

void require_spared(const Location& destination, const Checkpoint& source, std::string_view role) {
  if (!destination.stat() || !holds_source(destination, source)) return;
  throw advise(invalid("{} holds the {}, which is never replaced", destination.shown(), role), {},
               "give another destination");
}

void require_destination(const Location& destination, bool is_file, const Checkpoint* source,
                         bool overwrite) {
  if (destination.resolved().path.find(kUnfinishedSuffix) != std::string::npos) {
    throw invalid("{} would look unfinished, as its path has {} in it", destination.shown(),
                  kUnfinishedSuffix);
  }
  if (!destination.store->traits().is_writable) {
    throw advise(invalid("{} can only be read", destination.shown()), {}, "write to a folder or a bucket");
  }
  const std::optional<Entry> entry = destination.stat();
  if (!entry) {
    // A bucket's policy may forbid listing the folders above.
    if (destination.store->traits().is_remote) return;
    const Location above = destination.nearest_existing();
    if (!above.is_folder())
      throw invalid("cannot write {}: {} is a file", destination.shown(), above.shown());
    return;
  }
  if (source != nullptr) require_spared(destination, *source, "source");
  if (entry->is_folder == is_file) {
    throw invalid("{} is a {}, and the output is a {}", destination.shown(), is_file ? "folder" : "file",
                  is_file ? "file" : "folder");
  }
  if (entry->is_folder && is_vacant(destination)) return;
  // In a bucket, a single file appears before the attempt that writes it is over.
  if (is_file && !destination.store->traits().renames &&
      Staging::journal_folder(destination, Staging::Kind::kFile).stat()) {
    return;
  }
  if (!is_only_checkpoint(destination)) {
    throw advise(invalid("{} exists, and is not just a checkpoint", destination.shown()), {},
                 "give another destination: even --overwrite replaces only a checkpoint");
  }
  if (!overwrite)
    throw advise(invalid("{} exists", destination.shown()), {},
                 source != nullptr ? "add --overwrite to replace it" : "pass overwrite=True to replace it");
}

std::string lack_of_room(const Location& where, std::int64_t bytes, std::string_view purpose) {
  if (where.store->traits().is_remote) return {};
  const Location folder = where.nearest_existing();
  const std::optional<std::int64_t> free = folder.store->free_bytes(folder.path);
  if (!free || *free >= bytes) return {};
  return fmt::format("not enough disk space: {} needs {}, and {} has {} free", purpose, format_bytes(bytes),
                     folder.shown(), format_bytes(*free));
}

}  // namespace tensorferry
