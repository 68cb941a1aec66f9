// Memory for the arrays that a restore returns.
#pragma once
#include <vector>

#include "python/bindings.h"

namespace tensorferry::python {

struct Buffers {
  std::vector<MutableBytes> bytes;
  nb::list views;  // a memoryview for each, which owns it
};

// The large ones are cut from one stretch of huge pages, without which the page faults would cost more than
// the reading. Each gives its pages back as soon as it is dropped.
[[nodiscard]] Buffers allocate_buffers(const std::vector<std::int64_t>& sizes);

}  // namespace tensorferry::python
