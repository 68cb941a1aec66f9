// Cuts tensors into the pieces that units are made of, so that each piece is cheap to fetch from its source.
#pragma once
#include "core/tensor.h"

namespace tensorferry {

// Returns Orbax chunks of about 1 to 8 MiB, cut up to eight ways on the first and the last axis, so that a
// device which holds an eighth of either reads about an eighth.
[[nodiscard]] Grid tiles_for(const Tensor& tensor);

// Returns contiguous slabs of 4 MiB, or at most 8. Where they can, they end where a chunk of the source ends.
[[nodiscard]] Grid slabs_for(const Tensor& tensor);

// Returns the shape of the part of `tensor`, from its origin on, that comes from one stored chunk.
[[nodiscard]] Shape chunk_shape_in(const Tensor& tensor);

}  // namespace tensorferry
