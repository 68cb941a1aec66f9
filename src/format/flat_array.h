// An array whose bytes lie in a file as they are, in C order.
#pragma once
#include <vector>

#include "core/tensor.h"
#include "store/extent.h"

namespace tensorferry {

[[nodiscard]] Tensor flat_array(std::string name, DType dtype, const Shape& shape, Extent bytes);

// The same, cut into `slabs` that each have a CRC-32C, which is verified when the slab is read.
[[nodiscard]] Tensor flat_array(std::string name, DType dtype, const Grid& slabs, Extent bytes,
                                std::vector<std::uint32_t> crcs);

}  // namespace tensorferry
