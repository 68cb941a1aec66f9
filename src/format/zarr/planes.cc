#include <blosc.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "format/zarr/blosc.h"
#include "format/zarr/zstd_frame.h"

namespace tensorferry::zarr {
namespace {

constexpr std::int64_t kBlockBytes = 256 * kKiB;
constexpr std::int64_t kMostPlanes = 16;
// Blosc takes a block of fewer elements, and a short last block, for one stream.
constexpr std::int64_t kLeastPlaneBytes = 128;
constexpr std::int64_t kWordBytes = 4;

void put_word(std::byte* out, std::int64_t value) { std::memcpy(out, &value, kWordBytes); }

// The inner loop has a fixed length, so that the compiler vectorizes it.
template <std::size_t kSize>
void shuffle(const std::byte* __restrict from, std::size_t count, std::byte* __restrict to) {
  constexpr std::size_t kRun = 64;
  std::size_t done = 0;
  for (; done + kRun <= count; done += kRun) {
    std::array<std::array<std::byte, kRun>, kSize> runs;
    for (std::size_t i = 0; i < kRun; ++i) {
#pragma GCC unroll 16
      for (std::size_t plane = 0; plane < kSize; ++plane) runs[plane][i] = from[(done + i) * kSize + plane];
    }
    for (std::size_t plane = 0; plane < kSize; ++plane)
      std::memcpy(to + plane * count + done, runs[plane].data(), kRun);
  }
  for (std::size_t i = done * kSize; i < count * kSize; ++i) to[i % kSize * count + i / kSize] = from[i];
}

// Returns `block` shuffled into byte planes. The result is valid until the next call on this thread.
Bytes planes_of(Bytes block, std::int64_t element_size) {
  if (element_size == 1) return block;
  thread_local std::vector<std::byte> planes(kBlockBytes);
  constexpr std::array kShuffles{shuffle<2>, shuffle<4>, shuffle<8>, shuffle<16>};
  kShuffles.at(std::countr_zero<std::size_t>(element_size) - 1)(block.data(), block.size() / element_size,
                                                                planes.data());
  return Bytes(planes).first(block.size());
}

// Blosc takes a stream that is as long as its plane for uncompressed, so a compressed one must be shorter.
std::int64_t encode_stream(Bytes plane, bool checksum, MutableBytes out) {
  if (const std::optional<std::int64_t> size = huffman_frame(plane, checksum, out.first(plane.size() - 1)))
    return *size;
  if (checksum) return plain_frame(plane, out);
  std::memcpy(out.data(), plane.data(), plane.size());
  return std::ssize(plane);
}

// Returns a block size that leaves almost nothing for a short last block, which has its planes in one stream
// and compresses less.
std::int64_t block_bytes_for(std::int64_t raw_bytes, std::int64_t element_size) {
  return raw_bytes / element_size / ceil_div(raw_bytes, kBlockBytes) * element_size;
}

}  // namespace

std::int64_t planes_bound(std::int64_t raw_bytes) {
  const std::int64_t per_stream = kWordBytes + plain_frame_bytes(kBlockBytes) - kBlockBytes;
  const std::int64_t per_block = kWordBytes + kMostPlanes * per_stream;
  return BLOSC_MIN_HEADER_LENGTH + (ceil_div(raw_bytes, kBlockBytes) + 1) * per_block + raw_bytes;
}

std::int64_t encode_planes(Bytes raw, std::int64_t element_size, bool checksums, MutableBytes out) {
  const std::int64_t block_bytes = block_bytes_for(std::ssize(raw), element_size);
  const std::int64_t blocks = ceil_div(std::ssize(raw), block_bytes);
  std::int64_t end = BLOSC_MIN_HEADER_LENGTH + blocks * kWordBytes;
  for (std::int64_t i = 0; i < blocks; ++i) {
    put_word(&out[BLOSC_MIN_HEADER_LENGTH + i * kWordBytes], end);
    const std::int64_t size = std::min(block_bytes, std::ssize(raw) - i * block_bytes);
    const Bytes planes = planes_of(raw.subspan(i * block_bytes, size), element_size);
    const bool is_split = size == block_bytes && size / element_size >= kLeastPlaneBytes;
    const std::int64_t stream_bytes = is_split ? size / element_size : size;
    for (std::int64_t at = 0; at < size; at += stream_bytes) {
      const std::int64_t length =
          encode_stream(planes.subspan(at, stream_bytes), checksums, out.subspan(end + kWordBytes));
      put_word(&out[end], length);
      end += kWordBytes + length;
    }
  }
  const BloscHeader header{BLOSC_VERSION_FORMAT,
                           BLOSC_ZSTD_VERSION_FORMAT,
                           BLOSC_DOSHUFFLE | BLOSC_ZSTD_FORMAT << 5,
                           static_cast<std::uint8_t>(element_size),
                           static_cast<std::uint32_t>(raw.size()),
                           static_cast<std::uint32_t>(block_bytes),
                           static_cast<std::uint32_t>(end)};
  std::memcpy(out.data(), &header, sizeof header);
  return end;
}

}  // namespace tensorferry::zarr
