#include "engine/budget.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/error.h"
#include "core/text.h"
#include "store/machine.h"
#include "view/gather.h"

namespace tensorferry {
namespace {

constexpr int kMaxThreads = 1024;
constexpr std::int64_t kDefaultPerThread = 256 * kMiB;
constexpr std::int64_t kLeastPerThread = 16 * kMiB;
// This covers a thread's stack, and zstd's state for compressing and decompressing.
constexpr std::int64_t kThreadOverhead = 4 * kMiB;

}  // namespace

std::int64_t parse_memory(const std::string& text) {
  double amount = 0;
  const char* end = text.data() + text.size();
  std::string unit(std::from_chars(text.data(), end, amount).ptr, end);
  std::erase(unit, ' ');
  std::ranges::transform(unit, unit.begin(), [](unsigned char c) { return std::tolower(c); });
  const bool is_decimal = unit.size() == 2 && unit[1] == 'b';
  for (const char suffix : {'b', 'i'}) {
    if (unit.ends_with(suffix)) unit.pop_back();
  }
  const std::size_t power = unit.size() == 1 ? std::string_view("kmgt").find(unit[0]) + 1 : 0;
  const double bytes = amount * std::pow(is_decimal ? 1000 : 1024, power);
  if ((power == 0 && !unit.empty()) || !(bytes >= 1e6 && bytes <= kMaxTensorBytes)) {
    throw invalid(
        "the memory budget (--memory) is a size of at least 1 MB, such as 512MiB or 2GB, and '{}' is none",
        printable(text));
  }
  return static_cast<std::int64_t>(bytes);
}

Budget budget_of(const Resources& resources) {
  if (resources.threads < 0 || resources.memory < 0) throw invalid("threads and memory cannot be negative");
  const int asked = std::min(resources.threads > 0 ? resources.threads : usable_processors(), kMaxThreads);
  const std::int64_t memory = resources.memory > 0 ? std::min(resources.memory, usable_memory())
                                                   : std::min(asked * kDefaultPerThread, usable_memory() / 4);
  const auto threads = static_cast<int>(std::clamp<std::int64_t>(memory / kLeastPerThread, 1, asked));
  const std::int64_t window = std::max(memory / 16 / threads / kWindowBytes, std::int64_t{1}) * kWindowBytes;
  return {threads, window, std::max<std::int64_t>(memory - threads * (window + kThreadOverhead), 0), memory};
}

}  // namespace tensorferry
