// Seeded random data, and stored arrays that hold their readers to the contract.
#pragma once
#include <atomic>
#include <cstring>
#include <random>
#include <stdexcept>
#include <string>

#include "core/source.h"

namespace tensorferry {

class Random {
 public:
  explicit Random(std::uint64_t seed) : engine(seed) {}

  // Both ends are included.
  std::int64_t between(std::int64_t least, std::int64_t most) {
    return least + static_cast<std::int64_t>(engine() % (most - least + 1));
  }
  bool one_in(std::int64_t count) { return between(1, count) == 1; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[engine() % choices.size()];
  }

  std::string bytes(std::int64_t count) {
    std::string text(round_up(count, 8), '\0');
    for (char *at = text.data(), *end = at + text.size(); at < end; at += 8) {
      const std::uint64_t word = engine();
      std::memcpy(at, &word, 8);
    }
    text.resize(count);
    return text;
  }

  Box box_in(const Shape& shape) {
    Box box;
    for (const std::int64_t size : shape) {
      box.origin.push_back(between(0, size - 1));
      box.shape.push_back(between(1, size - box.origin.back()));
    }
    return box;
  }

  std::mt19937_64 engine;
};

inline std::string text_of(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}
inline std::byte* bytes_in(std::string& text) { return reinterpret_cast<std::byte*>(text.data()); }

// `chunks` has the cells of the grid one after the other, each padded to the full cell.
class ChunkedSource final : public Source {
 public:
  ChunkedSource(DType dtype, const Grid& grid, Access access, std::string chunks)
      : Source("sample", dtype, grid, access), chunks_(std::move(chunks)) {}

  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t chunk) const override {
    ++opened;
    ++unfinished;
    const std::int64_t bytes = volume(grid().cell) * size_of(dtype());
    return std::make_unique<Reader>(std::string_view(chunks_).substr(chunk * bytes, bytes), unfinished);
  }

  [[nodiscard]] bool is_remote() const override { return remote; }

  bool remote = false;
  mutable std::atomic<std::int64_t> opened = 0;
  mutable std::atomic<std::int64_t> unfinished = 0;

 private:
  class Reader final : public ChunkReader {
   public:
    Reader(std::string_view chunk, std::atomic<std::int64_t>& unfinished)
        : chunk_(chunk), unfinished_(unfinished) {}

    void read(std::int64_t offset, MutableBytes out) override {
      if (offset < end_) throw std::logic_error("a read goes backwards");
      end_ = offset + std::ssize(out);
      if (end_ > std::ssize(chunk_)) throw std::logic_error("a read leaves its chunk");
      std::memcpy(out.data(), &chunk_[offset], out.size());
    }
    void finish() override { --unfinished_; }

   private:
    std::string_view chunk_;
    std::atomic<std::int64_t>& unfinished_;
    std::int64_t end_ = 0;
  };

  std::string chunks_;
};

}  // namespace tensorferry
