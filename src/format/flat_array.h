// A stored array whose bytes lie in a file unencoded, in C order.
#pragma once
#include <vector>

#include "core/tensor.h"
#include "store/extent.h"

namespace tensorferry {

[[nodiscard]] Tensor flat_array(std::string name, DType dtype, const Shape& shape, Extent bytes);

// Returns such an array cut into `slabs`. Each slab has a CRC-32C, which is verified when it is read.
[[nodiscard]] Tensor flat_array(std::string name, DType dtype, const Grid& slabs, Extent bytes,
                                std::vector<std::uint32_t> crcs);

}  // namespace tensorferry
