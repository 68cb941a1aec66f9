#include "format/zarr/zstd_frame.h"

#include <xxhash.h>
#define ZSTD_STATIC_LINKING_ONLY
#include <zstd.h>

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace tensorferry::zarr {
namespace {

constexpr std::int64_t kFrameHeaderBytes = 10;
constexpr std::int64_t kBlockHeaderBytes = 3;
constexpr std::int64_t kZstdBlockBytes = ZSTD_BLOCKSIZE_MAX;

std::byte* put(std::byte* out, std::uint64_t value, std::size_t bytes) {
  std::memcpy(out, &value, bytes);
  return out + bytes;
}

std::size_t compress(Bytes raw, MutableBytes out,
                     std::initializer_list<std::pair<ZSTD_cParameter, int>> parameters) {
  thread_local const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(),
                                                                                  ZSTD_freeCCtx);
  ZSTD_CCtx_reset(context.get(), ZSTD_reset_session_and_parameters);
  // Weights compress no better at higher levels.
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_compressionLevel, 1);
  for (const auto& [name, value] : parameters) ZSTD_CCtx_setParameter(context.get(), name, value);
  return ZSTD_compress2(context.get(), out.data(), out.size(), raw.data(), raw.size());
}

}  // namespace

std::int64_t plain_frame(Bytes raw, MutableBytes out) {
  std::byte* end = put(out.data(), ZSTD_MAGICNUMBER, 4);
  end = put(end, 0b1000'0100, 1);     // a content size of four bytes, and a checksum
  end = put(end, (17 - 10) << 3, 1);  // a window of one block
  end = put(end, raw.size(), 4);
  for (Bytes rest = raw; !rest.empty();) {
    const std::size_t count = std::min<std::size_t>(rest.size(), kZstdBlockBytes);
    end = put(end, count << 3 | (count == rest.size() ? 1 : 0), kBlockHeaderBytes);
    end = std::copy_n(rest.data(), count, end);
    rest = rest.subspan(count);
  }
  return put(end, XXH64(raw.data(), raw.size(), 0), 4) - out.data();
}

std::int64_t plain_frame_bytes(std::int64_t raw_bytes) {
  return kFrameHeaderBytes + ceil_div(raw_bytes, kZstdBlockBytes) * kBlockHeaderBytes + raw_bytes + 4;
}

std::int64_t compress_frame(Bytes raw, MutableBytes out) {
  const std::size_t size = compress(raw, out, {{ZSTD_c_checksumFlag, 1}});
  if (ZSTD_isError(size) != 0) throw invalid("zstd failed: {}", ZSTD_getErrorName(size));
  return static_cast<std::int64_t>(size);
}

std::optional<std::int64_t> huffman_frame(Bytes raw, bool checksum, MutableBytes out) {
  // Matches here are chance, and cost more than they save. The search is left just able to find long runs.
  const std::size_t size = compress(raw, out,
                                    {{ZSTD_c_checksumFlag, checksum ? 1 : 0},
                                     {ZSTD_c_hashLog, 6},
                                     {ZSTD_c_minMatch, 7},
                                     {ZSTD_c_targetLength, 256},
                                     {ZSTD_c_literalCompressionMode, 1}});
  if (ZSTD_isError(size) != 0) return std::nullopt;
  return size;
}

}  // namespace tensorferry::zarr
