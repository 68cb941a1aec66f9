#include "format/zarr/chunk_encoder.h"

#include <xxhash.h>
#include <zstd.h>

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "kernel/checksum.h"

namespace tensorferry::zarr {
namespace {

constexpr std::int64_t kFrameHeaderBytes = 10;
constexpr std::int64_t kBlockHeaderBytes = 3;
constexpr std::int64_t kBlockBytes = ZSTD_BLOCKSIZE_MAX;

std::byte* put(std::byte* out, std::uint64_t value, std::size_t bytes) {
  std::memcpy(out, &value, bytes);
  return out + bytes;
}

// zarr 2 has no checksum codec, but a zstd frame may hold plain blocks and still end in a checksum.
void store_as_frame(Bytes raw, std::byte* out) {
  out = put(out, ZSTD_MAGICNUMBER, 4);
  out = put(out, 0b1000'0100, 1);     // a content size of four bytes, and a checksum
  out = put(out, (17 - 10) << 3, 1);  // a window of one block
  out = put(out, raw.size(), 4);
  for (Bytes rest = raw; !rest.empty();) {
    const std::size_t count = std::min<std::size_t>(rest.size(), kBlockBytes);
    out = put(out, count << 3 | (count == rest.size() ? 1 : 0), kBlockHeaderBytes);
    out = std::copy_n(rest.data(), count, out);
    rest = rest.subspan(count);
  }
  put(out, XXH64(raw.data(), raw.size(), 0), 4);
}

std::int64_t compress(Bytes raw, MutableBytes out) {
  thread_local const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(),
                                                                                  ZSTD_freeCCtx);
  // Weights compress no better at higher levels.
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_compressionLevel, 1);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_checksumFlag, 1);
  const std::size_t size = ZSTD_compress2(context.get(), out.data(), out.size(), raw.data(), raw.size());
  if (ZSTD_isError(size) != 0) throw invalid("zstd failed: {}", ZSTD_getErrorName(size));
  return static_cast<std::int64_t>(size);
}

}  // namespace

Metadata ChunkEncoder::metadata(DType dtype, const Grid& chunks) const {
  return {.version = version_,
          .dtype = dtype,
          .chunks = chunks,
          .zstd = !works_in_place(),
          .crc = works_in_place(),
          .key_has_c = version_ == 3,
          .separator = version_ == 3 ? '/' : '.'};
}

std::int64_t ChunkEncoder::bound(std::int64_t raw_bytes) const {
  if (compress_) return static_cast<std::int64_t>(ZSTD_compressBound(raw_bytes));
  if (works_in_place()) return raw_bytes + 4;
  return kFrameHeaderBytes + ceil_div(raw_bytes, kBlockBytes) * kBlockHeaderBytes + raw_bytes + 4;
}

std::int64_t ChunkEncoder::encode(Bytes raw, MutableBytes out) const {
  if (compress_) return compress(raw, out);
  if (works_in_place()) {
    put(&out[raw.size()], crc32c(raw), 4);
  } else {
    store_as_frame(raw, out.data());
  }
  return bound(std::ssize(raw));
}

}  // namespace tensorferry::zarr
