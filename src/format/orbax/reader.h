// Opens an Orbax item of any release.
#pragma once
#include "format/orbax/folders.h"

namespace tensorferry::orbax {

[[nodiscard]] Checkpoint open_item(const Found& found);

}  // namespace tensorferry::orbax
