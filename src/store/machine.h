// Says what this process may use of the machine, its cgroup's limits included.
#pragma once
#include <cstdint>

namespace tensorferry {

[[nodiscard]] int usable_processors();
[[nodiscard]] std::int64_t usable_memory();

// Raises the soft limit to the hard one: each chunk in the scratch folder, and each shard being written, is a
// file.
void allow_many_open_files();

}  // namespace tensorferry
