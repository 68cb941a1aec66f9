#include "engine/spill.h"

#include <algorithm>

#include "format/stream.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry {
namespace {

class DecodedOnce final : public Source {
 public:
  DecodedOnce(const Source& source, Tensor owner, const std::string& scratch)
      : Source(source.name(), source.dtype(), source.grid(), Access::kRandom),
        source_(source),
        owner_(std::move(owner)),
        spill_(source, 0, source.grid().size(), scratch) {}

  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t chunk) const override {
    const auto window = std::make_unique_for_overwrite<std::array<std::byte, kWindowBytes>>();
    return spill_.open(chunk, *window, [&] { return source_.open(chunk); });
  }
  [[nodiscard]] std::int64_t survey() const override { return source_.survey(); }

 private:
  const Source& source_;
  Tensor owner_;
  mutable Spill spill_;
};

}  // namespace

std::int64_t used_bytes(const Source& source, std::int64_t chunk) {
  Shape last = source.grid().box(chunk).shape;
  for (std::int64_t& index : last) --index;
  return (dot(last, strides_of(source.grid().cell)) + 1) * size_of(source.dtype());
}

std::shared_ptr<const UnnamedFile> Spill::file() {
  const std::scoped_lock lock(mutex_);
  if (!file_) file_ = std::make_shared<UnnamedFile>(folder_);
  return file_;
}

std::unique_ptr<ChunkReader> Spill::open(std::int64_t chunk, MutableBytes window,
                                         const std::function<std::unique_ptr<ChunkReader>()>& decode) {
  const std::int64_t start = (chunk - first_) * source_.chunk_bytes();
  Chunk& state = chunks_[chunk - first_];
  const std::scoped_lock lock(state.mutex);
  if (!state.is_decoded) {
    const std::int64_t end = used_bytes(source_, chunk);
    const std::unique_ptr<ChunkReader> reader = decode();
    reader->expect(0, end);
    const std::int64_t step = std::min(std::ssize(window), kMiB);
    for (std::int64_t done = 0; done < end; done += step) {
      const MutableBytes piece = window.first(std::min(step, end - done));
      reader->read(done, piece);
      file()->write(start + done, piece);
    }
    reader->finish();
    state.is_decoded = true;
  }
  return plain_reader(file(), start);
}

Tensor decoded_once(const Tensor& array, const std::string& scratch) {
  return stored(std::make_shared<DecodedOnce>(source_of(array), array, scratch));
}

}  // namespace tensorferry
