// Shares the memory that a caller allows between the threads and the units' buffers.
#pragma once
#include "tensorferry/options.h"

namespace tensorferry {

struct Budget {
  int threads;                // fewer than were asked for, if the memory is too little for them
  std::int64_t window_bytes;  // for each thread
  std::int64_t buffer_bytes;  // for the units in flight
};

[[nodiscard]] Budget share_out(const Resources& resources);

}  // namespace tensorferry
