// The interface of a stored array. Every lazy tensor is an expression over such arrays.
#pragma once
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/box.h"
#include "core/dtype.h"

namespace tensorferry {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

// Over a network, transferring this many bytes takes about as long as the latency of a request.
inline constexpr std::int64_t kRemoteRunBytes = kMiB;

struct Extent;  // see store/extent.h

// Reads the decoded bytes of one chunk, laid out in C order over the grid's full cell shape.
class ChunkReader {
 public:
  virtual ~ChunkReader() = default;
  // Each read starts at or after the end of the one before, and stays inside the array's own shape.
  virtual void read(std::int64_t offset, MutableBytes out) = 0;
  // Hints that the next reads cover this range, with no gap in it that is worth a second request.
  virtual void expect(std::int64_t /*offset*/, std::int64_t /*length*/) {}
  // Verifies the chunk's checksum. What was read may be trusted only after this returns.
  virtual void finish() {}
};

// An array that is stored as a grid of chunks. It is safe to use from several threads at once.
class Source {
 public:
  // Says what it costs to read a part of a chunk.
  enum class Access : std::uint8_t {
    kRandom,       // reading only that part
    kChecksummed,  // reading all of the chunk
    kCompressed,   // decoding all of the chunk
  };

  Source(std::string name, DType dtype, Grid grid, Access access)
      : name_(std::move(name)), grid_(std::move(grid)), dtype_(dtype), access_(access) {}
  virtual ~Source() = default;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] const Grid& grid() const { return grid_; }
  [[nodiscard]] Access access() const { return access_; }
  [[nodiscard]] std::int64_t chunk_bytes() const { return volume(grid_.cell) * size_of(dtype_); }

  [[nodiscard]] virtual std::unique_ptr<ChunkReader> open(std::int64_t chunk) const = 0;

  // Returns whether each read waits for a network, so that reads should be long and many should be in flight.
  [[nodiscard]] virtual bool is_remote() const { return false; }

  // Appends the ranges of remote files that a reader of `chunk` reads to give `length` decoded bytes from
  // `offset` on, in the order in which it reads them. The engine downloads them ahead, joined with their
  // neighbors, and the reader finds them in memory. What is left out costs requests of its own, and no more.
  virtual void locate(std::int64_t /*chunk*/, std::int64_t /*offset*/, std::int64_t /*length*/,
                      std::vector<Extent>& /*out*/) const {}

  // Returns false for a chunk that only another process has.
  [[nodiscard]] virtual bool has(std::int64_t /*chunk*/) const { return true; }

  // Without reading data, throws Error if a chunk's file is absent or too short. Returns how many chunks
  // were never stored, and so read as the fill value.
  [[nodiscard]] virtual std::int64_t survey() const { return 0; }

 private:
  std::string name_;
  Grid grid_;
  DType dtype_;
  Access access_;
};

// A stored array and the number of one of its chunks.
using ChunkId = std::pair<const Source*, std::int64_t>;

}  // namespace tensorferry
