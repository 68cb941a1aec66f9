// Streams verify and decode stored bytes from front to back, in little memory.
#pragma once
#include <optional>

#include "store/store.h"

namespace tensorferry {

class Stream {
 public:
  virtual ~Stream() = default;
  // Reads into `out`, which is not empty, and returns the count. Returns 0 at the end, and only once every
  // checksum has been verified.
  virtual std::int64_t read_some(MutableBytes out) = 0;
};

using OpenFile = std::shared_ptr<const InputFile>;

[[nodiscard]] std::unique_ptr<Stream> file_stream(OpenFile file, std::int64_t offset, std::int64_t length,
                                                  std::optional<std::uint32_t> crc);

// Returns a stream over `length` bytes whose last four are the CRC-32C of the others. That checksum must also
// equal `crc`, if it is given.
[[nodiscard]] std::unique_ptr<Stream> crc_stream(OpenFile file, std::int64_t offset, std::int64_t length,
                                                 std::optional<std::uint32_t> crc = {});

[[nodiscard]] std::unique_ptr<Stream> zstd_stream(std::unique_ptr<Stream> frames);

// Reads and drops up to `count` bytes. Returns how many there were.
std::int64_t skip(Stream& stream, std::int64_t count);

// Returns a reader of a chunk of exactly `size` bytes. Its errors start with `where`.
[[nodiscard]] std::unique_ptr<ChunkReader> stream_reader(std::unique_ptr<Stream> stream, std::int64_t size,
                                                         const Location& where);

// Returns a reader of a chunk that is stored unencoded, from `offset` on.
[[nodiscard]] std::unique_ptr<ChunkReader> plain_reader(OpenFile file, std::int64_t offset);

}  // namespace tensorferry
