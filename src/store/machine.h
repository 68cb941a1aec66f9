// Says what this process may use of the machine, its cgroup's limits included.
#pragma once
#include <cstdint>
#include <string>

namespace tensorferry {

[[nodiscard]] int usable_processors();
[[nodiscard]] std::int64_t usable_memory();
// Returns what is not in use at this moment. File caches count as free.
[[nodiscard]] std::int64_t available_memory();
// Returns a text that is the same for all processes on one host, also in different containers.
[[nodiscard]] std::string host_id();

// Raises the soft limit to the hard one: each chunk in the scratch folder, and each shard being written, is a
// file.
void allow_many_open_files();

}  // namespace tensorferry
