#include "store/machine.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>
#include <thread>
#include <vector>

#include "core/box.h"
#include "core/text.h"

namespace tensorferry {
namespace {

namespace fs = std::filesystem;

// Returns the process's cgroup and all above it, in the unified hierarchy and in the older one of
// `controller`.
std::vector<fs::path> cgroups(const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream membership("/proc/self/cgroup");
  for (std::string line; std::getline(membership, line);) {
    const std::vector<std::string> fields = split(line, ':');
    if (fields.size() != 3) continue;
    if (!fields[1].empty() && std::ranges::count(split(fields[1], ','), controller) == 0) continue;
    folders.push_back(fs::path("/sys/fs/cgroup") / fields[1]);
    for (const fs::path& part : fs::path(fields[2]).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

// Returns the number after `key`, in a file that has one such pair on each line.
std::optional<std::int64_t> field_of(const fs::path& file, const std::string& key) {
  std::ifstream lines(file);
  for (std::string word; lines >> word;) {
    if (std::int64_t value = 0; word == key && lines >> value) return value;
  }
  return std::nullopt;
}

}  // namespace

int usable_processors() {
  cpu_set_t allowed;
  std::int64_t count = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0
                           ? CPU_COUNT(&allowed)
                           : std::thread::hardware_concurrency();
  for (const fs::path& folder : cgroups("cpu")) {
    std::int64_t quota = 0;
    std::int64_t period = 0;
    std::ifstream(folder / "cpu.max") >> quota >> period;
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
    if (quota > 0 && period > 0) count = std::min(count, ceil_div(quota, period));
  }
  return std::max(static_cast<int>(count), 1);
}

std::int64_t usable_memory() {
  std::int64_t bytes = ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
  for (const fs::path& folder : cgroups("memory")) {
    for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
      std::int64_t limit = 0;
      if (std::ifstream(folder / name) >> limit) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

std::int64_t available_memory() {
  std::int64_t bytes = field_of("/proc/meminfo", "MemAvailable:").value_or(usable_memory() / kKiB) * kKiB;
  for (const fs::path& folder : cgroups("memory")) {
    for (const auto& [limit_file, use_file, prefix] :
         {std::tuple("memory.max", "memory.current", ""),
          std::tuple("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")}) {
      std::int64_t limit = 0;
      std::int64_t used = 0;
      if (!(std::ifstream(folder / limit_file) >> limit)) continue;
      std::ifstream(folder / use_file) >> used;
      for (const char* cache : {"active_file", "inactive_file"})
        used -= field_of(folder / "memory.stat", std::string(prefix) + cache).value_or(0);
      bytes = std::min(bytes, limit - std::max<std::int64_t>(used, 0));
    }
  }
  return std::max<std::int64_t>(bytes, 0);
}

std::string host_id() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id.empty() ? std::to_string(::gethostid()) : id;
}

void allow_many_open_files() {
  rlimit files{};
  if (::getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
}

}  // namespace tensorferry
