#include "view/mean.h"

#include <algorithm>

#include "core/error.h"
#include "core/lists.h"
#include "core/text.h"
#include "kernel/sums.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry {
namespace {

// The windows of all arrays together stay in a core's cache, unless that would make the reads very short.
std::int64_t mean_window_bytes(std::int64_t count) {
  constexpr std::int64_t kLeastBytes = 16 * kKiB;
  return std::max(2 * kWindowBytes / count / kLeastBytes, std::int64_t{1}) * kLeastBytes;
}

class MeanReader final : public ChunkReader {
 public:
  MeanReader(const std::vector<const Source*>& arrays, std::int64_t chunk, DType dtype) : dtype_(dtype) {
    std::int64_t widest = 0;
    for (const Source* array : arrays) {
      readers_.push_back(array->open(chunk));
      widest = std::max(widest, size_of(array->dtype()));
    }
    window_values_ =
        std::min(mean_window_bytes(std::ssize(arrays)) / widest, volume(arrays.front()->grid().cell));
    window_bytes_ = window_values_ * widest;
    windows_ = std::make_unique_for_overwrite<std::byte[]>(window_bytes_ * arrays.size());
    for (const Source* array : arrays)
      runs_.push_back({&windows_[runs_.size() * window_bytes_], array->dtype()});
  }

  void expect(std::int64_t offset, std::int64_t length) override {
    for (std::size_t i = 0; i < readers_.size(); ++i) {
      const std::int64_t size = size_of(runs_[i].dtype);
      readers_[i]->expect(offset / size_of(dtype_) * size, length / size_of(dtype_) * size);
    }
  }

  void read(std::int64_t offset, MutableBytes out) override {
    const std::int64_t first = offset / size_of(dtype_);
    const std::int64_t all = std::ssize(out) / size_of(dtype_);
    for (std::int64_t done = 0; done < all; done += window_values_) {
      const std::int64_t count = std::min(window_values_, all - done);
      for (std::size_t i = 0; i < readers_.size(); ++i) {
        const std::int64_t size = size_of(runs_[i].dtype);
        readers_[i]->read((first + done) * size, MutableBytes(&windows_[i * window_bytes_], count * size));
      }
      mean_values(runs_, count, dtype_, &out[done * size_of(dtype_)]);
    }
  }

  void finish() override {
    for (const std::unique_ptr<ChunkReader>& reader : readers_) reader->finish();
  }

 private:
  DType dtype_;
  std::vector<std::unique_ptr<ChunkReader>> readers_;
  std::int64_t window_values_ = 0;
  std::int64_t window_bytes_ = 0;
  std::unique_ptr<std::byte[]> windows_;
  std::vector<FloatRun> runs_;  // one for each window
};

class MeanSource final : public Source {
 public:
  MeanSource(std::span<const Tensor> owners, std::vector<const Source*> arrays, DType dtype)
      : Source(arrays.back()->name(), dtype, arrays.back()->grid(),
               std::ranges::max(arrays, {}, &Source::access)->access()),
        owners_(owners.begin(), owners.end()),
        arrays_(std::move(arrays)) {}

  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t chunk) const override {
    return std::make_unique<MeanReader>(arrays_, chunk, dtype());
  }

  [[nodiscard]] bool is_remote() const override { return std::ranges::any_of(arrays_, &Source::is_remote); }

  void locate(std::int64_t chunk, std::int64_t offset, std::int64_t length,
              std::vector<Extent>& out) const override {
    for (const Source* array : arrays_) {
      const std::int64_t size = size_of(array->dtype());
      array->locate(chunk, offset / size_of(dtype()) * size, length / size_of(dtype()) * size, out);
    }
  }

  [[nodiscard]] std::int64_t survey() const override {
    std::int64_t filled = 0;
    for (const Source* array : arrays_) filled += array->survey();
    return filled;
  }

 private:
  std::vector<Tensor> owners_;  // these keep arrays_ alive
  std::vector<const Source*> arrays_;
};

class RoundedLate final : public Node {
 public:
  RoundedLate(Tensor rounded, Tensor exact)
      : Node(rounded.dtype(), rounded.shape()), rounded_(std::move(rounded)), exact_(std::move(exact)) {}

  void lower(Walk walk, const Steps& then, Transfers& out) const override {
    (then.empty() ? rounded_ : exact_).node().lower(std::move(walk), then, out);
  }
  void collect(std::vector<const Source*>& out) const override { exact_.node().collect(out); }

 private:
  Tensor rounded_;
  Tensor exact_;
};

class BoxReader final : public ChunkReader {
 public:
  explicit BoxReader(const Tensor& chunk) : flat_(reshape(chunk, {volume(chunk.shape())})) {}

  void read(std::int64_t offset, MutableBytes out) override {
    const std::int64_t size = size_of(flat_.dtype());
    read_box(flat_, {{offset / size}, {std::ssize(out) / size}}, out.data());
  }

 private:
  Tensor flat_;
};

class Rechunked final : public Source {
 public:
  Rechunked(const Tensor& tensor, const Shape& cell)
      : Source(source_of(tensor).name(), tensor.dtype(), {tensor.shape(), cell}, Access::kRandom),
        tensor_(tensor) {}

  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t chunk) const override {
    const Box box = grid().box(chunk);
    Tensor part = tensor_;
    for (int axis = 0; axis < part.rank(); ++axis) {
      part = slice(part, axis, box.origin[axis], box.origin[axis] + box.shape[axis]);
      Shape padding = part.shape();
      padding[axis] = grid().cell[axis] - box.shape[axis];
      if (padding[axis] > 0) part = concat({{part, zeros(dtype(), padding)}}, axis);
    }
    return std::make_unique<BoxReader>(part);
  }

  [[nodiscard]] std::int64_t survey() const override {
    std::int64_t filled = 0;
    for (const Source* source : sources_of(tensor_)) filled += source->survey();
    return filled;
  }

 private:
  Tensor tensor_;
};

}  // namespace

Tensor mean(std::span<const Tensor> arrays) {
  const std::vector<const Source*> sources =
      mapped(arrays, [](const Tensor& array) { return &source_of(array); });
  const Tensor& last = arrays.back();
  for (const Source* source : sources) {
    if (is_wide_float(source->dtype()) && source->grid().shape == last.shape() &&
        source->grid().cell == sources.back()->grid().cell)
      continue;
    throw invalid("{} cannot be averaged with {}", format_type(source->dtype(), source->grid().shape),
                  format_type(last.dtype(), last.shape()));
  }
  const auto mean_as = [&](DType dtype) {
    return stored(std::make_shared<MeanSource>(arrays, sources, dtype));
  };
  const Tensor result = mean_as(last.dtype());
  return last.dtype() < DType::kFloat32 ? rounded_late(result, mean_as(DType::kFloat32)) : result;
}

std::int64_t mean_reader_bytes(std::int64_t count) { return count * mean_window_bytes(count); }

Tensor rounded_late(const Tensor& rounded, const Tensor& exact) {
  const auto node = std::make_shared<const RoundedLate>(rounded, exact);
  return {node, node->type()};
}

Tensor rechunked(const Tensor& tensor, const Shape& cell) {
  return stored(std::make_shared<Rechunked>(tensor, cell));
}

}  // namespace tensorferry
