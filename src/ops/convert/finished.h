// A conversion may be killed after its commit, and --resume must then find that nothing is left to do.
#pragma once
#include "ops/convert/conversion.h"

namespace tensorferry {

// Returns whether the destination holds the conversion's tensors, bit for bit, and the accompanying files. It
// may read all of the source and the destination.
[[nodiscard]] bool is_finished(const Conversion& conversion);

}  // namespace tensorferry
