// Tells the files that one checkpoint consists of, which --overwrite and retention may remove, from those
// that only lie among them. A sidecar's list decides where there is one, and otherwise the format's own names
// do.
#pragma once

#include "store/staging.h"

namespace tensorferry {

struct SortedFiles {
  std::vector<Entry> own;
  std::vector<Entry> others;
};

// Separates the checkpoint's own files from the others in `files`, the occupants of the destination. The
// checkpoint may be incomplete. It is a safetensors file, a model folder, an Orbax step, or a conversion's
// run with only step 0.
[[nodiscard]] SortedFiles sort_files(const Destination& destination, std::vector<Entry> files);

// Works like sort_files() for a step of a run, where a model's files are somebody's export and not the step's
// own.
[[nodiscard]] SortedFiles sort_step_files(const Destination& step, std::vector<Entry> files);

// Returns a name that shows at a glance that `folder` is more than one checkpoint, if there is one. It spares
// the listing of a large tree of folders.
[[nodiscard]] std::optional<std::string> first_foreign_file(const Location& folder);

// Returns the destination at `place`, which is resolved already, with nothing to replace.
[[nodiscard]] Destination destination_at(const Location& place,
                                         Destination::Kind kind = Destination::Kind::kFolder);

}  // namespace tensorferry
