// The parts of the local store: files that are written at the speed of their disk, and locks.
#pragma once
#include <memory>
#include <optional>
#include <string>

#include "store/store.h"

namespace tensorferry {

[[nodiscard]] bool is_tmpfs(const std::string& path);

[[nodiscard]] std::unique_ptr<OutputFile> create_local_file(const std::string& path, std::int64_t size);
// Returns null if the path is taken.
[[nodiscard]] std::unique_ptr<OutputFile> create_new_local_file(const std::string& path, std::int64_t size);
[[nodiscard]] std::unique_ptr<OutputFile> join_local_file(const std::string& path, std::int64_t size);

// Locks on local files. They are POSIX record locks, which NFS and Lustre share between hosts and which a
// forked child does not inherit. The kernel does not enforce them between the threads of one process, so this
// file does.
// Implements Store::lock().
[[nodiscard]] std::shared_ptr<void> lock_file(const std::string& path);

// Implements Store::compare_and_swap(), but leaves the folder unsynced. A power cut cannot tear a content
// that fits one sector.
[[nodiscard]] bool swap_content(const std::string& path, const std::optional<std::string>& expected,
                                const std::optional<std::string>& wanted);

}  // namespace tensorferry
