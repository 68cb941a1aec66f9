// Blosc 1 frames: a header, the start of each block, and the blocks. A shuffled block has one plane for each
// byte of an element, and each plane is a stream of its own.
#pragma once
#include "format/stream.h"
#include "format/zarr/metadata.h"

namespace tensorferry::zarr {

struct BloscHeader {
  std::uint8_t version;
  std::uint8_t compressor_version;
  std::uint8_t flags;
  std::uint8_t element_size;
  std::uint32_t raw_bytes;
  std::uint32_t block_bytes;
  std::uint32_t frame_bytes;
};

// Decodes a chunk of `metadata` a block at a time. `frame` gives the `length` bytes at `offset` of `file`,
// which is read directly only for blocks that are stored out of their order.
[[nodiscard]] std::unique_ptr<Stream> blosc_stream(std::unique_ptr<Stream> frame, OpenFile file,
                                                   std::int64_t offset, std::int64_t length,
                                                   const Metadata& metadata);

[[nodiscard]] std::int64_t planes_bound(std::int64_t raw_bytes);

// Writes `raw` as a Blosc frame of byte planes, and returns the size. libblosc reads it, but its own writer
// has no checksums and takes several times as long for a larger result. With `checksums`, every plane is a
// zstd frame that has one.
std::int64_t encode_planes(Bytes raw, std::int64_t element_size, bool checksums, MutableBytes out);

}  // namespace tensorferry::zarr
