// A zarr array as a stored array.
#pragma once
#include "format/key_value.h"
#include "format/zarr/metadata.h"

namespace tensorferry::zarr {

// The key of `part` of the array that is stored under `name`.
[[nodiscard]] std::string key_of(std::string_view name, std::string_view part);

// The checksum of each stored chunk, as ChunkEncoder gives it. It is not set for a chunk that was not stored.
using Checksums = std::vector<std::optional<std::uint32_t>>;

// With `complete`, every chunk was stored, so an absent one is damage and not the fill value. `crcs`
// is empty if none were recorded.
[[nodiscard]] std::shared_ptr<const Source> open_array(std::shared_ptr<const KeyValues> values,
                                                       std::string name, Metadata metadata, bool complete,
                                                       Checksums crcs = {});

}  // namespace tensorferry::zarr
