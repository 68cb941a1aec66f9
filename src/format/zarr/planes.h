// Writes a chunk as a Blosc frame of byte planes. libblosc reads it, but its own writer has no checksums and
// takes several times as long for a larger result.
#pragma once
#include "core/source.h"

namespace tensorferry::zarr {

[[nodiscard]] std::int64_t planes_bound(std::int64_t raw_bytes);

// Encodes `raw` and returns the size. With `checksums`, every plane is a zstd frame that has one.
std::int64_t encode_planes(Bytes raw, std::int64_t element_size, bool checksums, MutableBytes out);

}  // namespace tensorferry::zarr
