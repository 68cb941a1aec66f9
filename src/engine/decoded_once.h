// For a job that is many runs of the engine, each of which would decode the same large chunks again.
#pragma once
#include "core/tensor.h"

namespace tensorferry {

// `array` is a stored array. Each chunk is decoded into the scratch folder when it is first needed, and stays
// there as long as the result does.
[[nodiscard]] Tensor decoded_once(const Tensor& array, const std::string& scratch);

}  // namespace tensorferry
