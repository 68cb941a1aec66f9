// Stored bytes, checked and decoded from the front to the back in little memory.
#pragma once
#include <optional>

#include "store/store.h"

namespace tensorferry {

class Stream {
 public:
  virtual ~Stream() = default;
  // `out` is not empty. Returns 0 at the end, and only once every checksum has been verified.
  virtual std::int64_t read_some(MutableBytes out) = 0;
};

using OpenFile = std::shared_ptr<const InputFile>;

[[nodiscard]] std::unique_ptr<Stream> file_stream(OpenFile file, std::int64_t offset, std::int64_t length,
                                                  std::optional<std::uint32_t> crc);

// For `length` bytes of which the last four are the CRC-32C of the others. That must also be `crc`, if
// there is one.
[[nodiscard]] std::unique_ptr<Stream> crc_stream(OpenFile file, std::int64_t offset, std::int64_t length,
                                                 std::optional<std::uint32_t> crc = {});

[[nodiscard]] std::unique_ptr<Stream> zstd_stream(std::unique_ptr<Stream> frames);

// Reads and drops up to `count` bytes. Returns how many there were.
std::int64_t skip(Stream& stream, std::int64_t count);

// A chunk of exactly `size` bytes. Its errors start with `where`.
[[nodiscard]] std::unique_ptr<ChunkReader> stream_reader(std::unique_ptr<Stream> stream, std::int64_t size,
                                                         const Location& where);

// A chunk that is stored as it is, from `offset` on.
[[nodiscard]] std::unique_ptr<ChunkReader> plain_reader(OpenFile file, std::int64_t offset);

}  // namespace tensorferry
