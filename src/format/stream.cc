#include "format/stream.h"

#define ZSTD_STATIC_LINKING_ONLY
#include <zstd.h>
#include <zstd_errors.h>

#include <algorithm>
#include <array>
#include <utility>

#include "core/error.h"
#include "format/decoder_memory.h"
#include "kernel/checksum.h"

namespace tensorferry {
namespace {

static_assert(std::endian::native == std::endian::little, "every format here is little-endian");

// A piece of this size is still in the cache when its checksum is taken.
constexpr std::int64_t kPieceBytes = 256 * kKiB;

// Reads forward through one range of a file.
class Pass {
 public:
  explicit Pass(OpenFile file) : file_(std::move(file)) {}

  void expect(std::int64_t offset, std::int64_t length) { stream_ = file_->stream(offset, length); }
  void read(std::int64_t offset, MutableBytes out) { (stream_ ? *stream_ : *file_).read(offset, out); }

 private:
  OpenFile file_;
  std::unique_ptr<const InputFile> stream_;
};

class FileStream final : public Stream {
 public:
  // With `crc_follows`, the checksum is in the four bytes after the range.
  FileStream(OpenFile file, std::int64_t offset, std::int64_t length, std::optional<std::uint32_t> crc,
             bool crc_follows)
      : pass_(std::move(file)),
        offset_(offset),
        end_(offset + length),
        expected_(crc),
        crc_follows_(crc_follows) {
    pass_.expect(offset, length + (crc_follows ? 4 : 0));
  }

  std::int64_t read_some(MutableBytes out) override {
    out = out.first(std::min({std::ssize(out), end_ - offset_, kPieceBytes}));
    if (!out.empty()) pass_.read(offset_, out);
    offset_ += std::ssize(out);
    if (expected_ || crc_follows_) crc_ = crc32c(out, crc_);
    if (offset_ < end_) return std::ssize(out);
    if (crc_follows_ && !stored_) pass_.read(end_, std::as_writable_bytes(std::span(&stored_.emplace(), 1)));
    for (const std::optional<std::uint32_t>& written : {stored_, expected_}) {
      if (!written || crc_ == *written) continue;
      throw damaged("the data that ends at byte {} has the checksum {:08x}, and was written with {:08x}",
                    end_, crc_, *written);
    }
    return std::ssize(out);
  }

 private:
  Pass pass_;
  std::int64_t offset_;
  std::int64_t end_;
  std::optional<std::uint32_t> expected_;
  std::optional<std::uint32_t> stored_;  // the checksum that follows the range, once it is read
  bool crc_follows_;
  std::uint32_t crc_ = 0;
};

class ZstdStream final : public Stream {
 public:
  explicit ZstdStream(std::unique_ptr<Stream> frames)
      : frames_(std::move(frames)), state_(spare() ? std::move(spare()) : std::make_unique<State>()) {
    ZSTD_DCtx_reset(state_->context.get(), ZSTD_reset_session_only);
  }
  ~ZstdStream() override {
    if (is_usual()) spare() = std::move(state_);
  }

  std::int64_t read_some(MutableBytes out) override {
    ZSTD_outBuffer output{out.data(), out.size(), 0};
    while (output.pos == 0) {
      if (input_.pos == input_.size)
        input_ = {state_->input.data(), static_cast<std::size_t>(frames_->read_some(state_->input)), 0};
      if (input_.size == 0 && between_frames_) break;
      if (between_frames_ || !memory_) reserve_window();
      const std::size_t wanted = ZSTD_decompressStream(state_->context.get(), &output, &input_);
      if (ZSTD_getErrorCode(wanted) == ZSTD_error_frameParameter_windowTooLarge)
        throw damaged("its zstd data asks for a window past the limit of 128 MiB");
      if (ZSTD_isError(wanted) != 0) throw damaged("its zstd data is corrupt: {}", ZSTD_getErrorName(wanted));
      between_frames_ = wanted == 0;
      if (input_.size == 0 && output.pos == 0 && !between_frames_)
        throw damaged("its zstd data is cut short");
    }
    return static_cast<std::int64_t>(output.pos);
  }

 private:
  struct State {
    std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context{ZSTD_createDCtx(), ZSTD_freeDCtx};
    std::array<std::byte, kPieceBytes> input;
  };

  // Keeps one decoder for each thread, since setting one up costs more than decoding a small chunk.
  static std::unique_ptr<State>& spare() {
    thread_local std::unique_ptr<State> state;
    return state;
  }

  [[nodiscard]] bool is_usual() const { return !memory_ || memory_->is_usual(); }

  // Reserves memory for the frame that starts here. zstd itself refuses a window above its default limit.
  void reserve_window() {
    std::uint64_t window = 1U << ZSTD_WINDOWLOG_LIMIT_DEFAULT;
    ZSTD_frameHeader header;
    if (ZSTD_getFrameHeader(&header, state_->input.data() + input_.pos, input_.size - input_.pos) == 0)
      window = std::min<std::uint64_t>({window, header.windowSize, header.frameContentSize});
    if (memory_ && window <= window_) return;
    window_ = window;
    memory_.emplace(window);
  }

  std::optional<DecoderMemory> memory_;
  std::uint64_t window_ = 0;
  std::unique_ptr<Stream> frames_;
  std::unique_ptr<State> state_;
  ZSTD_inBuffer input_{};
  bool between_frames_ = false;
};

class StreamReader final : public ChunkReader {
 public:
  StreamReader(std::unique_ptr<Stream> stream, std::int64_t size, Location where)
      : stream_(std::move(stream)), size_(size), where_(std::move(where)) {}

  void read(std::int64_t offset, MutableBytes out) override try {
    position_ += skip(*stream_, offset - position_);
    while (!out.empty()) {
      const std::int64_t count = stream_->read_some(out);
      if (count == 0) throw wrong_size();
      position_ += count;
      out = out.subspan(count);
    }
  } catch (const Error& error) {
    throw failed(error);
  }

  void finish() override try {
    position_ += skip(*stream_, size_ - position_ + 1);
    if (position_ != size_) throw wrong_size();
  } catch (const Error& error) {
    throw failed(error);
  }

 private:
  [[nodiscard]] Error failed(const Error& error) const {
    if (error.kind() == Error::Kind::kDamaged) where_.store->drop_cache();
    return about(where_.shown(), error);
  }

  [[nodiscard]] Error wrong_size() const {
    return damaged("a chunk of {} bytes decodes to {}", size_,
                   position_ > size_ ? "more" : std::to_string(position_));
  }

  std::unique_ptr<Stream> stream_;
  std::int64_t size_;
  Location where_;
  std::int64_t position_ = 0;
};

class PlainReader final : public ChunkReader {
 public:
  PlainReader(OpenFile file, std::int64_t start) : pass_(std::move(file)), start_(start) {}
  void read(std::int64_t offset, MutableBytes out) override { pass_.read(start_ + offset, out); }
  void expect(std::int64_t offset, std::int64_t length) override { pass_.expect(start_ + offset, length); }

 private:
  Pass pass_;
  std::int64_t start_;
};

}  // namespace

std::unique_ptr<Stream> file_stream(OpenFile file, std::int64_t offset, std::int64_t length,
                                    std::optional<std::uint32_t> crc) {
  return std::make_unique<FileStream>(std::move(file), offset, length, crc, false);
}

std::unique_ptr<Stream> crc_stream(OpenFile file, std::int64_t offset, std::int64_t length,
                                   std::optional<std::uint32_t> crc) {
  if (length < 4) throw damaged("{} bytes are too few to end in a checksum", length);
  return std::make_unique<FileStream>(std::move(file), offset, length - 4, crc, true);
}

std::unique_ptr<Stream> zstd_stream(std::unique_ptr<Stream> frames) {
  return std::make_unique<ZstdStream>(std::move(frames));
}

std::int64_t skip(Stream& stream, std::int64_t count) {
  std::array<std::byte, 64 * kKiB> dropped;
  std::int64_t done = 0;
  for (std::int64_t got = 1; got > 0 && done < count; done += got)
    got = stream.read_some(std::span(dropped).first(std::min(count - done, std::ssize(dropped))));
  return done;
}

std::unique_ptr<ChunkReader> stream_reader(std::unique_ptr<Stream> stream, std::int64_t size,
                                           const Location& where) {
  return std::make_unique<StreamReader>(std::move(stream), size, where);
}

std::unique_ptr<ChunkReader> plain_reader(OpenFile file, std::int64_t offset) {
  return std::make_unique<PlainReader>(std::move(file), offset);
}

}  // namespace tensorferry
