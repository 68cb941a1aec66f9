// Writes zstd frames. Each function returns the frame's size.
#pragma once
#include <optional>

#include "core/source.h"

namespace tensorferry::zarr {

// zarr 2 has no checksum codec, but a frame may hold plain blocks and still end in a checksum.
std::int64_t plain_frame(Bytes raw, MutableBytes out);
[[nodiscard]] std::int64_t plain_frame_bytes(std::int64_t raw_bytes);

// Compresses `raw`, with a checksum. `out` must have space for the worst case.
std::int64_t compress_frame(Bytes raw, MutableBytes out);

// Compresses bytes that are unevenly distributed but do not repeat, such as exponents. Returns nullopt if
// `out` is too short.
std::optional<std::int64_t> huffman_frame(Bytes raw, bool checksum, MutableBytes out);

}  // namespace tensorferry::zarr
