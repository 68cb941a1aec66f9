// CRC-32C, as zarr and OCDBT use it.
#pragma once
#include <cstdint>
#include <string_view>

#include "core/source.h"

namespace tensorferry {

// Returns the checksum. `before` is the checksum of the bytes that came before these.
[[nodiscard]] std::uint32_t crc32c(Bytes bytes, std::uint32_t before = 0);

[[nodiscard]] inline Bytes bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

}  // namespace tensorferry
