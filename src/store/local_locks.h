// Locks on local files. They are POSIX record locks, which NFS and Lustre share between hosts and which a
// forked child does not inherit. The kernel does not enforce them between the threads of one process, so this
// file does.
#pragma once

#include <memory>
#include <optional>
#include <string>

namespace tensorferry {

// Implements Store::lock().
[[nodiscard]] std::shared_ptr<void> lock_file(const std::string& path);

// Implements Store::compare_and_swap(), but leaves the folder unsynced. A power cut cannot tear a content
// that fits one sector.
[[nodiscard]] bool swap_content(const std::string& path, const std::optional<std::string>& expected,
                                const std::optional<std::string>& wanted);

}  // namespace tensorferry
