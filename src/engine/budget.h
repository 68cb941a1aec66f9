// Shares the memory that a caller allows between the threads and the units' buffers.
#pragma once
#include "tensorferry/options.h"

namespace tensorferry {

struct Budget {
  int threads;                // fewer than were asked for, if there is too little memory for them
  std::int64_t window_bytes;  // the read window of each thread
  std::int64_t buffer_bytes;  // the buffers of the units in flight
  std::int64_t memory_bytes;  // the total
};

// Returns the bytes in a size as people write it, such as 512MiB, 2GB or 1.5g.
[[nodiscard]] std::int64_t parse_memory(const std::string& text);

[[nodiscard]] Budget budget_of(const Resources& resources);

}  // namespace tensorferry
