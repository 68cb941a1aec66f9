// Writes a local file at the speed of its disk.
#pragma once
#include "store/store.h"

namespace tensorferry {

[[nodiscard]] bool is_tmpfs(const std::string& path);

[[nodiscard]] std::unique_ptr<OutputFile> create_local_file(const std::string& path, std::int64_t size);
// Returns null if the path is taken.
[[nodiscard]] std::unique_ptr<OutputFile> create_new_local_file(const std::string& path, std::int64_t size);
[[nodiscard]] std::unique_ptr<OutputFile> join_local_file(const std::string& path, std::int64_t size);

}  // namespace tensorferry
