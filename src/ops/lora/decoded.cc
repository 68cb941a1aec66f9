#include "ops/lora/decoded.h"

#include <mutex>

#include "format/stream.h"
#include "store/scratch.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry::lora {
namespace {

class Decoded final : public Source {
 public:
  Decoded(const Tensor& array, const Source& base, std::string folder)
      : Source(base.name(), base.dtype(), base.grid(), Access::kRandom),
        array_(array),
        base_(base),
        folder_(std::move(folder)) {}

  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t chunk) const override {
    const std::scoped_lock lock(mutex_);
    if (!file_) decode();
    return plain_reader(file_, starts_[chunk]);
  }

  [[nodiscard]] std::int64_t survey() const override { return base_.survey(); }

 private:
  void decode() const {
    auto file = std::make_shared<Scratch>(folder_, 0);
    const std::int64_t size = size_of(dtype());
    std::vector<std::byte> window(kWindowBytes);
    starts_.clear();
    for (std::int64_t chunk = 0; chunk < grid().size(); ++chunk) {
      starts_.push_back(file->entry().size);
      Shape last = grid().box(chunk).shape;
      for (std::int64_t& index : last) --index;
      const std::int64_t end = dot(last, strides_of(grid().cell, size)) + size;
      const std::unique_ptr<ChunkReader> reader = base_.open(chunk);
      reader->expect(0, end);
      for (std::int64_t done = 0; done < end; done += kWindowBytes) {
        const MutableBytes piece = MutableBytes(window).first(std::min(kWindowBytes, end - done));
        reader->read(done, piece);
        file->append(piece);
      }
      reader->finish();
    }
    file_ = std::move(file);
  }

  Tensor array_;  // keeps base_ alive
  const Source& base_;
  std::string folder_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<const Scratch> file_;
  mutable std::vector<std::int64_t> starts_;  // of each chunk in the file
};

}  // namespace

Tensor decoded_once(const Tensor& array, const std::string& scratch) {
  const Source& base = source_of(array);
  const bool is_costly = base.access() != Source::Access::kRandom || base.is_remote();
  if (!is_costly || array.bytes() < kWindowBytes) return array;
  return stored(std::make_shared<Decoded>(array, base, scratch_folder(scratch)));
}

}  // namespace tensorferry::lora
