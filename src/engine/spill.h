// Chunks that are decoded into scratch files on their first use.
#pragma once
#include <map>
#include <mutex>

#include "engine/plan.h"
#include "store/scratch.h"

namespace tensorferry {

class SpilledChunk {
 public:
  // The first call copies from `decode()` through `window`, and calls that come meanwhile wait for it.
  [[nodiscard]] std::unique_ptr<ChunkReader> open(
      const ChunkId& chunk, const std::string& folder, MutableBytes window,
      const std::function<std::unique_ptr<ChunkReader>()>& decode);

 private:
  std::mutex mutex_;
  std::shared_ptr<const Scratch> file_;
};

}  // namespace tensorferry
