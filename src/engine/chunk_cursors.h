// Reads chunks that are larger than the caller's buffers, in several calls and one pass.
#pragma once
#include <map>
#include <memory>
#include <vector>

#include "engine/fill.h"
#include "engine/plan.h"

namespace tensorferry {

// Keeps a chunk open from one call to the next, so that requests which go through it from front to back
// decode it once. Any other order gives the same data, and opens the chunk again. One thread uses it.
class ChunkCursors {
 public:
  // The downloads of remote chunks stay within `resources`.
  explicit ChunkCursors(const Resources& resources);
  ~ChunkCursors();

  // Works like the free function fill(), but on the calling thread. The buffers may be trusted only after
  // finish() has returned.
  std::vector<Rounded> fill(const std::vector<Request>& requests);

  // Verifies the checksums of the chunks that are still open, and closes them.
  void finish();

 private:
  class Cursor;

  std::int64_t download_bytes_;
  std::map<ChunkId, std::unique_ptr<Cursor>> open_;
};

}  // namespace tensorferry
