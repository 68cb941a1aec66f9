// What this process may use of the machine, its cgroup's limits included.
#pragma once
#include <cstdint>

namespace tensorferry {

[[nodiscard]] int usable_processors();
[[nodiscard]] std::int64_t usable_memory();

}  // namespace tensorferry
