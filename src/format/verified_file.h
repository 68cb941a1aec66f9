// Recorded files that opening a checkpoint does not read, such as a tokenizer. They are verified when used.
#pragma once
#include "format/sidecar.h"

namespace tensorferry {

// Returns `file` in a store that can only be read. Opening the result reads all of the file, and throws Error
// if it is absent or does not match `record`.
[[nodiscard]] Location verified_file(const Location& file, const Sidecar::File& record);
// This overload does not ask the store. `seen` is the file as it is now, or nullopt to look when it is
// opened.
[[nodiscard]] Location verified_file(const Location& file, const Sidecar::File& record,
                                     std::optional<Entry> seen);

// Returns the model files in `folder`'s kCarriedFolder. If `sidecar` lists any, they are the result, lost or
// not, and a note names the others.
[[nodiscard]] ModelFiles carried_files(const Location& folder, const Sidecar& sidecar,
                                       std::vector<std::string>& notes);

}  // namespace tensorferry
