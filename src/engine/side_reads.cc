#include "engine/side_reads.h"

#include <algorithm>
#include <cstring>

#include "engine/spill.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry {
namespace {

// This covers zstd's usual window, its state and its input.
constexpr std::int64_t kSideDecoderBytes = 3 * kMiB;

// A small chunk takes less memory than its decoder.
bool is_read_at_once(const Source& source) {
  return source.is_remote() || source.chunk_bytes() <= kSideDecoderBytes;
}

}  // namespace

// Holds a share of the allowance, as a decoder or as the decoded chunk.
class SideReads::Reader final : public ChunkReader {
 public:
  Reader(SideReads& reads, std::int64_t cost) : reads_(reads), cost_(cost) {}
  Reader(const Reader&) = delete;
  ~Reader() override {
    decoder_.reset();
    decoded_.reset();
    reads_.unused_ += cost_;
  }

  void open(const Source& source, std::int64_t chunk) {
    decoder_ = source.open(chunk);
    if (!is_read_at_once(source)) return;
    const std::int64_t bytes = used_bytes(source, chunk);
    decoded_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
    decoder_->expect(0, bytes);
    decoder_->read(0, MutableBytes(decoded_.get(), bytes));
    decoder_->finish();
    decoder_.reset();
  }

  void read(std::int64_t offset, MutableBytes out) override {
    if (decoder_) return decoder_->read(offset, out);
    std::memcpy(out.data(), &decoded_[offset], out.size());
  }
  void finish() override {
    if (decoder_) decoder_->finish();
  }

 private:
  SideReads& reads_;
  std::int64_t cost_;
  std::unique_ptr<ChunkReader> decoder_;
  std::unique_ptr<std::byte[]> decoded_;
};

class SideReads::Array final : public Source {
 public:
  Array(const Source& source, Tensor owner, std::shared_ptr<SideReads> reads)
      : Source(source.name(), source.dtype(), source.grid(), std::max(source.access(), Access::kChecksummed)),
        source_(source),
        owner_(std::move(owner)),
        reads_(std::move(reads)) {}

  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t chunk) const override {
    const std::int64_t cost = cost_of(source_);
    for (std::int64_t unused = reads_->unused_; unused >= cost;) {
      if (!reads_->unused_.compare_exchange_weak(unused, unused - cost)) continue;
      auto reader = std::make_unique<Reader>(*reads_, cost);
      reader->open(source_, chunk);
      return reader;
    }
    const auto window = std::make_unique_for_overwrite<std::array<std::byte, kWindowBytes>>();
    return Spill(source_, chunk, 1, reads_->scratch_).open(chunk, *window, [&] {
      return source_.open(chunk);
    });
  }

  [[nodiscard]] bool is_remote() const override { return source_.is_remote(); }
  void locate(std::int64_t chunk, std::int64_t /*offset*/, std::int64_t /*length*/,
              std::vector<Extent>& out) const override {
    source_.locate(chunk, 0, used_bytes(source_, chunk), out);
  }
  [[nodiscard]] std::int64_t survey() const override { return source_.survey(); }

 private:
  const Source& source_;
  Tensor owner_;
  std::shared_ptr<SideReads> reads_;
};

std::int64_t SideReads::cost_of(const Source& source) {
  if (!source.is_remote() && source.access() != Source::Access::kCompressed) return 0;
  return is_read_at_once(source) ? source.chunk_bytes() : kSideDecoderBytes;
}

Tensor SideReads::limited(const Tensor& array, std::shared_ptr<SideReads> reads) {
  const Source& source = source_of(array);
  return cost_of(source) == 0 ? array : stored(std::make_shared<Array>(source, array, std::move(reads)));
}

}  // namespace tensorferry
