#include "ops/destination.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "ops/replaceable.h"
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
  for (const std::string_view suffix : {".gguf", ".bin", ".pt", ".pth"}) {
    if (destination.path.ends_with(suffix))
      throw advise(invalid("{} files are not written", suffix), {}, "name a folder or a .safetensors file");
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
  if (const auto stranger = stranger_in(destination, source != nullptr ? source->files : ModelFiles())) {
    const std::string holds = *stranger == destination.name() ? "" : ": it holds " + printable(*stranger);
    throw advise(invalid("{} exists, and is not just a checkpoint{}", destination.shown(), holds), {},
                 "give another destination: even --overwrite replaces only one checkpoint");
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
