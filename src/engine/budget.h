// Shares the memory that a caller allows between the threads and the units' buffers.
#pragma once
#include "tensorferry/options.h"

namespace tensorferry {

struct Budget {
  int threads;                // fewer than were asked for, if the memory is too little for them
  std::int64_t window_bytes;  // for each thread
  std::int64_t buffer_bytes;  // for the units in flight
  std::int64_t memory_bytes;  // in all
};

// The bytes in a size as people write it: 512MiB, 2GB, 1.5g.
[[nodiscard]] std::int64_t parse_memory(const std::string& text);

[[nodiscard]] Budget budget_of(const Resources& resources);

}  // namespace tensorferry
