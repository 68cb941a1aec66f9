// Chunks that are decoded into a scratch file on their first use.
#pragma once
#include <functional>
#include <mutex>

#include "core/tensor.h"
#include "store/scratch.h"

namespace tensorferry {

// Returns the bytes of a decoded chunk up to its last element. The padding of one at an edge may follow.
[[nodiscard]] std::int64_t used_bytes(const Source& source, std::int64_t chunk);

// Holds the chunks [first, first + count) of `source`. They share one file, as a process may open only so
// many.
class Spill {
 public:
  Spill(const Source& source, std::int64_t first, std::int64_t count, std::string folder)
      : source_(source), first_(first), folder_(std::move(folder)), chunks_(count) {}

  // Returns a reader of the decoded chunk. The first call for a chunk copies it from `decode()` through
  // `window`, and concurrent calls wait for it.
  [[nodiscard]] std::unique_ptr<ChunkReader> open(
      std::int64_t chunk, MutableBytes window, const std::function<std::unique_ptr<ChunkReader>()>& decode);

 private:
  struct Chunk {
    std::mutex mutex;
    bool is_decoded = false;
  };

  [[nodiscard]] std::shared_ptr<const UnnamedFile> file();

  const Source& source_;
  std::int64_t first_;
  std::string folder_;
  std::vector<Chunk> chunks_;
  std::mutex mutex_;
  std::shared_ptr<const UnnamedFile> file_;
};

// Returns `array`, a stored array, with each chunk decoded at most once. It serves a job of many engine runs,
// each of which would decode the same chunks again. Decoded chunks stay in the scratch folder while the
// result lives.
[[nodiscard]] Tensor decoded_once(const Tensor& array, const std::string& scratch);

}  // namespace tensorferry
