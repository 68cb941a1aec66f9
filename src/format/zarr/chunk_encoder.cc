#include "format/zarr/chunk_encoder.h"

#include <zstd.h>

#include <cstring>

#include "format/zarr/blosc.h"
#include "format/zarr/zstd_frame.h"
#include "kernel/checksum.h"

namespace tensorferry::zarr {

Metadata ChunkEncoder::metadata(DType dtype, const Grid& chunks) const {
  const bool planes = compression_ == Compression::kPlanes;
  return {.version = version_,
          .dtype = dtype,
          .chunks = chunks,
          .zstd = !planes && !works_in_place(),
          .blosc = planes,
          .crc = ends_in_crc(),
          .key_has_c = version_ == 3,
          .separator = version_ == 3 ? '/' : '.'};
}

std::int64_t ChunkEncoder::bound(std::int64_t raw_bytes) const {
  if (compression_ == Compression::kZstd) return static_cast<std::int64_t>(ZSTD_compressBound(raw_bytes));
  if (compression_ == Compression::kPlanes) return planes_bound(raw_bytes) + 4;
  return works_in_place() ? raw_bytes + 4 : plain_frame_bytes(raw_bytes);
}

std::int64_t ChunkEncoder::encode(Bytes raw, DType dtype, MutableBytes out) const {
  if (compression_ == Compression::kZstd) return compress_frame(raw, out);
  std::int64_t size = std::ssize(raw);
  if (compression_ == Compression::kPlanes) {
    size = encode_planes(raw, size_of(dtype), !ends_in_crc(), out);
  } else if (!works_in_place()) {
    size = plain_frame(raw, out);
  }
  if (!ends_in_crc()) return size;
  const std::uint32_t crc = crc32c(out.first(size));
  std::memcpy(&out[size], &crc, sizeof crc);
  return size + 4;
}

std::uint32_t ChunkEncoder::checksum(Bytes encoded) const {
  if (!ends_in_crc()) return crc32c(encoded);
  std::uint32_t crc = 0;
  std::memcpy(&crc, encoded.last(sizeof crc).data(), sizeof crc);
  return crc;
}

}  // namespace tensorferry::zarr
