// A stack of factors is read a layer at a time, and each such read would decode all of its chunks.
#pragma once
#include <string>

#include "core/tensor.h"

namespace tensorferry::lora {

// `array` is a stored array. On first use it is decoded into a temporary file in `scratch`.
[[nodiscard]] Tensor decoded_once(const Tensor& array, const std::string& scratch);

}  // namespace tensorferry::lora
