#include "format/zarr/blosc.h"

#include <blosc.h>

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/text.h"
#include "format/decoder_memory.h"

namespace tensorferry::zarr {
namespace {

constexpr std::int64_t kMaxBlockBytes = 32 * kMiB;
constexpr std::int64_t kMaxBlocks = 1 << 17;
constexpr std::uint8_t kOneStream = 0x10;
constexpr std::int64_t kHeaderBytes = sizeof(BloscHeader);
static_assert(kHeaderBytes == BLOSC_MIN_HEADER_LENGTH);

// libblosc takes only complete frames, so each block is put into a frame of its own.
struct LoneBlock {
  BloscHeader header;
  std::uint32_t start = sizeof(LoneBlock);
};

class BloscStream final : public Stream {
 public:
  BloscStream(std::unique_ptr<Stream> frame, OpenFile file, std::int64_t offset, std::int64_t length,
              const Metadata& metadata)
      : frame_(std::move(frame)),
        file_(std::move(file)),
        offset_(offset),
        length_(length),
        metadata_(metadata) {}

  std::int64_t read_some(MutableBytes out) override {
    if (position_ == 0) read_head();
    if (is_plain()) return frame_->read_some(out);
    if (unread_.empty()) {
      if (next_ == starts_.size()) {
        skip(*frame_, length_ - position_);
        return 0;
      }
      const std::int64_t size =
          std::min<std::int64_t>(header_.block_bytes, header_.raw_bytes - next_ * header_.block_bytes);
      if (std::ssize(out) >= size) return decode_next(out.first(size));
      if (!block_) block_ = std::make_unique_for_overwrite<std::byte[]>(header_.block_bytes);
      unread_ = {block_.get(), static_cast<std::size_t>(decode_next(MutableBytes(block_.get(), size)))};
    }
    const std::size_t count = std::min(out.size(), unread_.size());
    std::memcpy(out.data(), unread_.data(), count);
    unread_ = unread_.subspan(count);
    return static_cast<std::int64_t>(count);
  }

 private:
  static Error corrupt(std::string_view how) { return damaged("its Blosc data is corrupt: {}", how); }

  [[nodiscard]] bool is_plain() const { return (header_.flags & BLOSC_MEMCPYED) != 0; }

  void read(std::int64_t at, MutableBytes out) {
    if (at + std::ssize(out) > length_) throw corrupt("it is cut short");
    if (at < position_) return file_->read(offset_ + at, out);
    skip(*frame_, at - position_);
    position_ = at + std::ssize(out);
    while (!out.empty()) out = out.subspan(frame_->read_some(out));
  }

  // No checksum covers the header in zarr 2, and these fields would decode to other values without an error.
  [[nodiscard]] bool agrees_with_metadata() const {
    const int shuffle = (header_.flags & BLOSC_DOSHUFFLE) + (header_.flags & BLOSC_DOBITSHUFFLE) / 2;
    return metadata_.version != 2 ||
           ((metadata_.shuffle < 0 || shuffle == metadata_.shuffle) &&
            (header_.element_size == 1 || header_.element_size == size_of(metadata_.dtype)));
  }

  void read_head() {
    read(0, std::as_writable_bytes(std::span(&header_, 1)));
    if (header_.version != BLOSC_VERSION_FORMAT || header_.frame_bytes != length_ ||
        header_.raw_bytes != volume(metadata_.chunks.cell) * size_of(metadata_.dtype) ||
        header_.block_bytes == 0 || !agrees_with_metadata()) {
      throw corrupt("its header does not describe this chunk");
    }
    if (is_plain()) return;
    const std::int64_t count = ceil_div(header_.raw_bytes, header_.block_bytes);
    if (header_.block_bytes > kMaxBlockBytes || count > kMaxBlocks) {
      throw damaged("its Blosc data has {} of {}, and the limits are {} and {}", counted(count, "block"),
                    format_bytes(header_.block_bytes), counted(kMaxBlocks, "block"),
                    format_bytes(kMaxBlockBytes));
    }
    starts_.resize(count);
    read(kHeaderBytes, std::as_writable_bytes(std::span(starts_)));
    edges_ = starts_;
    std::ranges::sort(edges_);
    if (edges_.front() < position_ || edges_.back() >= length_) throw corrupt("a block lies outside it");
    if (std::ranges::adjacent_find(edges_) != edges_.end()) throw corrupt("two blocks have one start");
    edges_.push_back(length_);
    // This covers a block as stored and as decoded, and libblosc's two buffers.
    memory_.emplace(4 * std::int64_t{header_.block_bytes});
    stored_ = std::make_unique_for_overwrite<std::byte[]>(sizeof(LoneBlock) + most_stored());
  }

  [[nodiscard]] std::int64_t most_stored() const {
    return header_.block_bytes + header_.block_bytes / 4 + kKiB;
  }

  std::int64_t decode_next(MutableBytes out) {
    const std::uint32_t start = starts_[next_++];
    const std::int64_t stored = *std::ranges::upper_bound(edges_, start) - start;
    if (stored > most_stored()) throw corrupt("a block is longer than what it holds");
    LoneBlock lone{header_};
    if (out.size() < header_.block_bytes) lone.header.flags |= kOneStream;
    lone.header.raw_bytes = lone.header.block_bytes = out.size();
    lone.header.frame_bytes = sizeof lone + stored;
    std::memcpy(stored_.get(), &lone, sizeof lone);
    read(start, MutableBytes(&stored_[sizeof lone], stored));
    if (blosc_decompress_ctx(stored_.get(), out.data(), out.size(), 1) != std::ssize(out))
      throw corrupt(fmt::format("block {} does not decode, or fails its checksum", next_ - 1));
    return std::ssize(out);
  }

  std::unique_ptr<Stream> frame_;
  OpenFile file_;
  std::int64_t offset_;
  std::int64_t length_;
  const Metadata& metadata_;
  std::int64_t position_ = 0;  // the position of `frame_`
  BloscHeader header_{};
  std::vector<std::uint32_t> starts_;
  std::vector<std::uint32_t> edges_;  // the starts in order, and the end
  std::size_t next_ = 0;
  std::optional<DecoderMemory> memory_;
  std::unique_ptr<std::byte[]> stored_;
  std::unique_ptr<std::byte[]> block_;
  Bytes unread_;
};

}  // namespace

std::unique_ptr<Stream> blosc_stream(std::unique_ptr<Stream> frame, OpenFile file, std::int64_t offset,
                                     std::int64_t length, const Metadata& metadata) {
  return std::make_unique<BloscStream>(std::move(frame), std::move(file), offset, length, metadata);
}

}  // namespace tensorferry::zarr
