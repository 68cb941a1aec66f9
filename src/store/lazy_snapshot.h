// A view of a folder in a bucket for a restore, whose cost does not grow with the checkpoint's data files.
#pragma once
#include <map>

#include "store/store.h"

namespace tensorferry {

// As an Entry::version in a bucket, this matches any version of a file of that size.
inline constexpr std::uint64_t kAnyVersion = ~std::uint64_t{0};

// Works like Location::snapshot(). If one request cannot list all that is below `folder`, the result lists
// each folder when it is first asked about, and answers from memory after that.
[[nodiscard]] Location lazy_snapshot(const Location& folder);

// Has a lazy snapshot take `folder` to hold the files in `sizes`, by their names, and never list it. It does
// nothing in any other store. Reading a file that is absent or has another size throws Error of the kind
// kDamaged, unless `require_unchanged` finds that the checkpoint was removed or replaced.
void assume_files(const Location& folder, const std::map<std::string, std::int64_t>& sizes,
                  std::function<void()> require_unchanged);

}  // namespace tensorferry
