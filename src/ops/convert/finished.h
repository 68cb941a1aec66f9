// A conversion may be killed after its commit, and --resume must then find that nothing is left to do.
#pragma once
#include "ops/convert/conversion.h"

namespace tensorferry {

// Whether the destination holds the conversion's tensors, bit for bit, and the files that go with them. It
// may read all of both.
[[nodiscard]] bool is_finished(const Conversion& conversion);

}  // namespace tensorferry
