// Encodes a zarr chunk so that TensorStore verifies it: with a CRC-32C, or as a zstd frame with a checksum.
#pragma once
#include "core/source.h"
#include "format/zarr/metadata.h"

namespace tensorferry::zarr {

class ChunkEncoder {
 public:
  ChunkEncoder(int version, bool compress) : version_(version), compress_(compress) {}

  [[nodiscard]] Metadata metadata(DType dtype, const Grid& chunks) const;

  [[nodiscard]] bool has_fixed_size() const { return !compress_; }
  // Whether encode() may be given an `out` that starts with the raw bytes.
  [[nodiscard]] bool works_in_place() const { return version_ == 3 && !compress_; }
  // The encoded size, or the most that it can be.
  [[nodiscard]] std::int64_t bound(std::int64_t raw_bytes) const;

  // Returns the encoded size.
  std::int64_t encode(Bytes raw, MutableBytes out) const;

 private:
  int version_;
  bool compress_;
};

}  // namespace tensorferry::zarr
