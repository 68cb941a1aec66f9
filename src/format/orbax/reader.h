// Opens an Orbax item of any release.
#pragma once
#include "format/orbax/folders.h"

namespace tensorferry::orbax {

// `others` are items with further chunks of the same save, as the processes of a job keep them in local
// folders. Call it through open_confirmed().
[[nodiscard]] Checkpoint open_item(const Found& found, const std::vector<Location>& others = {});

// Opens the tree in another item of the step that `checkpoint` is of. Throws Error if that step has been
// replaced or removed since.
[[nodiscard]] Checkpoint open_other_item(const Checkpoint& checkpoint, const std::string& item);

}  // namespace tensorferry::orbax
