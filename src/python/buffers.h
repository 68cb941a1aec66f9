// Memory for the arrays that a restore returns.
#pragma once
#include <vector>

#include "python/bindings.h"

namespace tensorferry::python {

struct Buffers {
  std::vector<MutableBytes> bytes;
  nb::list views;  // a memoryview for each buffer, which owns it
};

// Large buffers share one mapping of huge pages, because page faults would otherwise cost more than the
// reading. Each buffer releases its pages as soon as it is dropped.
[[nodiscard]] Buffers allocate_buffers(const std::vector<std::int64_t>& sizes);

}  // namespace tensorferry::python
