// Encodes a zarr chunk so that TensorStore verifies it: with a CRC-32C, or in zstd frames with checksums.
#pragma once
#include "core/source.h"
#include "format/zarr/metadata.h"
#include "tensorferry/convert.h"

namespace tensorferry::zarr {

class ChunkEncoder {
 public:
  ChunkEncoder(int version, Compression compression) : version_(version), compression_(compression) {}

  [[nodiscard]] Metadata metadata(DType dtype, const Grid& chunks) const;

  [[nodiscard]] bool has_fixed_size() const { return compression_ == Compression::kNone; }
  // Returns whether encode() may be given an `out` that starts with the raw bytes.
  [[nodiscard]] bool works_in_place() const { return version_ == 3 && has_fixed_size(); }
  // Returns the encoded size, or an upper bound on it.
  [[nodiscard]] std::int64_t bound(std::int64_t raw_bytes) const;

  // Returns the encoded size.
  std::int64_t encode(Bytes raw, DType dtype, MutableBytes out) const;
  // Returns the CRC-32C of an encoded chunk. If the chunk ends in one, that is the result.
  [[nodiscard]] std::uint32_t checksum(Bytes encoded) const;

 private:
  [[nodiscard]] bool ends_in_crc() const { return version_ == 3 && compression_ != Compression::kZstd; }

  int version_;
  Compression compression_;
};

}  // namespace tensorferry::zarr
