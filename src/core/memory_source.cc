#include "core/memory_source.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/error.h"

namespace tensorferry {
namespace {

class RepeatReader final : public ChunkReader {
 public:
  explicit RepeatReader(Bytes pattern) : pattern_(pattern) {}

  void read(std::int64_t offset, MutableBytes out) override {
    if (pattern_.empty()) {
      std::memset(out.data(), 0, out.size());
      return;
    }
    for (std::size_t at = offset % pattern_.size(); !out.empty(); at = 0) {
      const std::size_t count = std::min(out.size(), pattern_.size() - at);
      std::memcpy(out.data(), &pattern_[at], count);
      out = out.subspan(count);
    }
  }

 private:
  Bytes pattern_;
};

class MemorySource final : public Source {
 public:
  MemorySource(std::string name, DType dtype, const Shape& shape, Bytes bytes)
      : Source(std::move(name), dtype, one_cell(shape), Access::kRandom),
        bytes_(bytes.begin(), bytes.end()) {}

  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t /*chunk*/) const override {
    return repeat_reader(bytes_);
  }

 private:
  std::vector<std::byte> bytes_;
};

}  // namespace

std::shared_ptr<const Source> memory_source(std::string name, DType dtype, const Shape& shape, Bytes bytes) {
  if (checked_bytes(dtype, shape) != std::ssize(bytes) && !bytes.empty())
    throw invalid("{} bytes do not make a {}", bytes.size(), format_type(dtype, shape));
  return std::make_shared<MemorySource>(std::move(name), dtype, shape, bytes);
}

std::unique_ptr<ChunkReader> repeat_reader(Bytes pattern) { return std::make_unique<RepeatReader>(pattern); }

}  // namespace tensorferry
