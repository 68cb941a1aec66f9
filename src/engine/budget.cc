#include "engine/budget.h"

#include <algorithm>

#include "core/error.h"
#include "store/machine.h"
#include "view/gather.h"

namespace tensorferry {
namespace {

constexpr int kMaxThreads = 1024;
constexpr std::int64_t kDefaultPerThread = 256 * kMiB;
constexpr std::int64_t kLeastPerThread = 16 * kMiB;
// Its stack, and the state of zstd in both directions.
constexpr std::int64_t kThreadOverhead = 4 * kMiB;

}  // namespace

Budget share_out(const Resources& resources) {
  if (resources.threads < 0 || resources.memory < 0) throw invalid("threads and memory cannot be negative");
  const int asked = std::min(resources.threads > 0 ? resources.threads : usable_processors(), kMaxThreads);
  const std::int64_t memory = resources.memory > 0 ? std::min(resources.memory, usable_memory())
                                                   : std::min(asked * kDefaultPerThread, usable_memory() / 4);
  const auto threads = static_cast<int>(std::clamp<std::int64_t>(memory / kLeastPerThread, 1, asked));
  const std::int64_t window = std::max(memory / 16 / threads / kWindowBytes, std::int64_t{1}) * kWindowBytes;
  return {threads, window, std::max<std::int64_t>(memory - threads * (window + kThreadOverhead), 0)};
}

}  // namespace tensorferry
