// The metadata of a zarr array, versions 2 and 3, as far as Orbax and TensorStore use them for checkpoints.
#pragma once
#include <array>
#include <string>

#include "core/box.h"

namespace tensorferry::zarr {

inline constexpr std::int64_t kMaxChunks = 1 << 22;  // the limit for one array

struct Metadata {
  int version = 3;
  DType dtype = DType::kFloat32;
  Grid chunks;  // the pieces that are encoded
  Shape shard;  // the shape of a stored value that holds chunks and an index; meaningful if `sharded`
  bool sharded = false;
  bool index_first = false;
  bool index_crc = false;
  bool zstd = false;
  bool blosc = false;
  int shuffle = -1;  // Blosc's shuffle mode, where zarr 2 states it
  bool crc = false;  // each encoded chunk ends in its CRC-32C
  bool key_has_c = true;
  char separator = '/';
  std::array<std::byte, 16> fill{};

  [[nodiscard]] bool is_compressed() const { return zstd || blosc; }
};

[[nodiscard]] constexpr const char* metadata_name(int version) {
  return version == 2 ? ".zarray" : "zarr.json";
}

// Returns the key, below the array's name, of the stored value at `position` of its grid.
[[nodiscard]] std::string chunk_key(const Metadata& metadata, const Shape& position);

// Throws Error for what is malformed, and names what is not supported.
[[nodiscard]] Metadata decode_metadata(const std::string& json);

// Encodes only what we write: no shards, a fill value of zero, and `crc` only in version 3.
[[nodiscard]] std::string encode_metadata(const Metadata& metadata);

}  // namespace tensorferry::zarr
