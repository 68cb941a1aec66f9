// Opens an Orbax item of any release.
#pragma once
#include "format/orbax/folders.h"

namespace tensorferry::orbax {

// `others` are items with further chunks of the same save, as the processes of a job keep them in local
// folders.
[[nodiscard]] Checkpoint open_item(const Found& found, const std::vector<Location>& others = {});

}  // namespace tensorferry::orbax
