#include "engine/spill.h"

#include <algorithm>

#include "format/stream.h"

namespace tensorferry {

std::unique_ptr<ChunkReader> SpilledChunk::open(const ChunkId& chunk, const std::string& folder,
                                                MutableBytes window,
                                                const std::function<std::unique_ptr<ChunkReader>()>& decode) {
  const std::scoped_lock lock(mutex_);
  if (!file_) {
    const Grid& grid = chunk.first->grid();
    const std::int64_t size = size_of(chunk.first->dtype());
    Shape last = grid.box(chunk.second).shape;
    for (std::int64_t& index : last) --index;
    const std::int64_t end = dot(last, strides_of(grid.cell, size)) + size;
    const std::unique_ptr<ChunkReader> reader = decode();
    reader->expect(0, end);
    auto file = std::make_shared<Scratch>(folder, 0);
    for (std::int64_t done = 0; done < end; done = file->entry().size) {
      const MutableBytes piece = window.first(std::min({std::ssize(window), kMiB, end - done}));
      reader->read(done, piece);
      file->append(piece);
    }
    reader->finish();
    file_ = std::move(file);
  }
  return plain_reader(file_, 0);
}

}  // namespace tensorferry
