// Opens a zarr array as a Source.
//
// An array is its Metadata (metadata.h) and one value in a KeyValues for each chunk, or for each shard of
// chunks. Reading a chunk stacks the Streams that the metadata calls for: CRC-32C, and then zstd or Blosc
// (blosc.h). ChunkEncoder (chunk_encoder.h) goes the other way, with the frames of zstd_frame.h and blosc.h.
#pragma once
#include "format/key_value.h"
#include "format/zarr/metadata.h"

namespace tensorferry::zarr {

// Returns the key of `part` of the array that is stored under `name`.
[[nodiscard]] std::string key_of(std::string_view name, std::string_view part);

// The checksum of each stored chunk, as ChunkEncoder gives it. It is not set for a chunk that was not stored.
using Checksums = std::vector<std::optional<std::uint32_t>>;

// Returns the array that is stored under `name`. With `complete`, every chunk was stored, so an absent one is
// damage and not the fill value. `crcs` is empty if none were recorded. `is_intact` says that a survey would
// find nothing.
[[nodiscard]] std::shared_ptr<const Source> open_array(std::shared_ptr<const KeyValues> values,
                                                       std::string name, Metadata metadata, bool complete,
                                                       Checksums crcs = {}, bool is_intact = false);

}  // namespace tensorferry::zarr
