#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>

#include "core/error.h"
#include "kernel/float_bits.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry {
namespace {

// Elements of a tensor, counted in C order.
struct Elements {
  std::int64_t first = 0;
  std::int64_t end = 0;
};

Tensor flattened(const Tensor& tensor) { return reshape(tensor, {volume(tensor.shape())}); }

void locate_elements(const Tensor& tensor, const Elements& elements, std::vector<Extent>& out) {
  const Shape count{elements.end - elements.first};
  Transfers transfers;
  lower(flattened(tensor), {{elements.first}, count}, count, 0, transfers);
  for (const Transfer& transfer : transfers) locate_transfers({&transfer, 1}, out);
}

// Reads the elements of a tensor in C order, a range at a time.
class Cursor {
 public:
  Cursor(const Tensor& tensor, std::int64_t read_ahead) : flat_(flattened(tensor)) {
    // A checksummed chunk is read in full however little is wanted, and a request is slow, so read further
    // ahead.
    const Source& source = source_of(tensor);
    const bool is_random = source.access() == Source::Access::kRandom && !source.is_remote();
    read_ahead_ = (is_random ? read_ahead : 512 * kKiB) / size_of(tensor.dtype());
  }

  // Reading ahead stops at `end`, since only the elements before it have been downloaded.
  void stop_at(std::int64_t end) { end_ = end; }

  const std::byte* at(std::int64_t first, std::int64_t count) {
    const std::int64_t size = size_of(flat_.dtype());
    if (first < first_ || first + count > first_ + count_) {
      first_ = first;
      count_ = std::max(count, std::min(read_ahead_, end_ - first));
      held_.resize(std::max<std::size_t>(held_.size(), count_ * size));
      read_box(flat_, {{first_}, {count_}}, held_.data());
    }
    return &held_[(first - first_) * size];
  }

 private:
  Tensor flat_;
  std::int64_t end_ = flat_.shape()[0];
  std::int64_t read_ahead_ = 0;
  std::int64_t first_ = 0;
  std::int64_t count_ = 0;
  std::vector<std::byte> held_;
};

// Writes `count` values, from element `first` on.
using Dequantize = std::function<void(Cursor& codes, Cursor& scales, std::int64_t first, std::int64_t count,
                                      std::byte* out)>;

// Returns the codes and the scales that these values are made of.
using InputsOf = std::function<std::pair<Elements, Elements>(const Elements& values)>;

class DequantizingReader final : public ChunkReader {
 public:
  DequantizingReader(const Tensor& codes, const Tensor& scales, std::int64_t size,
                     const Dequantize& dequantize, const InputsOf& inputs_of)
      : codes_(codes, 0),
        scales_(scales, 16 * kKiB),
        size_(size),
        dequantize_(dequantize),
        inputs_of_(inputs_of) {}

  void expect(std::int64_t offset, std::int64_t length) override {
    const auto [codes, scales] = inputs_of_({offset / size_, (offset + length) / size_});
    codes_.stop_at(codes.end);
    scales_.stop_at(scales.end);
  }

  void read(std::int64_t offset, MutableBytes out) override {
    for (std::int64_t done = 0; done < std::ssize(out); done += kWindowBytes) {
      dequantize_(codes_, scales_, (offset + done) / size_,
                  std::min(kWindowBytes, std::ssize(out) - done) / size_, &out[done]);
    }
  }

 private:
  Cursor codes_;
  Cursor scales_;
  std::int64_t size_;  // bytes per value
  const Dequantize& dequantize_;
  const InputsOf& inputs_of_;
};

class DequantizedSource final : public Source {
 public:
  DequantizedSource(DType dtype, const Shape& shape, const Tensor& codes, Tensor scales,
                    Dequantize dequantize, InputsOf inputs_of)
      : Source(source_of(codes).name(), dtype, one_cell(shape), Access::kRandom),
        codes_(codes),
        scales_(std::move(scales)),
        dequantize_(std::move(dequantize)),
        inputs_of_(std::move(inputs_of)) {}

  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t /*chunk*/) const override {
    return std::make_unique<DequantizingReader>(codes_, scales_, size_of(dtype()), dequantize_, inputs_of_);
  }

  void locate(std::int64_t /*chunk*/, std::int64_t offset, std::int64_t length,
              std::vector<Extent>& out) const override {
    const std::int64_t size = size_of(dtype());
    const auto [codes, scales] = inputs_of_({offset / size, (offset + length) / size});
    // The reader takes turns between the two. If it is streamed, only what comes last can stay in reach.
    locate_elements(scales_, scales, out);
    locate_elements(codes_, codes, out);
  }

  [[nodiscard]] bool is_remote() const override { return sources_of(codes_).front()->is_remote(); }

  [[nodiscard]] std::int64_t survey() const override {
    std::int64_t filled = 0;
    for (const Tensor& input : {codes_, scales_}) {
      for (const Source* source : sources_of(input)) filled += source->survey();
    }
    return filled;
  }

 private:
  Tensor codes_;
  Tensor scales_;
  Dequantize dequantize_;
  InputsOf inputs_of_;
};

constexpr std::int64_t kMxBlock = 32;
using MxTable = std::array<std::array<std::uint16_t, 16>, 256>;

// Returns the bfloat16 value for every scale and code.
MxTable make_mx_table() {
  constexpr std::array kMagnitudes{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  MxTable table{};
  for (int scale = 0; scale < 256; ++scale) {
    for (int code = 0; code < 16; ++code) {
      const float magnitude = std::ldexp(kMagnitudes[code % 8], scale - 127);
      table[scale][code] = to_bfloat16(code < 8 ? magnitude : -magnitude);
    }
  }
  return table;
}

std::pair<Elements, Elements> mx_inputs_of(const Elements& values) {
  const Elements blocks{values.first / kMxBlock, ceil_div(values.end, kMxBlock)};
  return {{blocks.first * kMxBlock / 2, blocks.end * kMxBlock / 2}, blocks};
}

void dequantize_mx_values(Cursor& codes, Cursor& scales, std::int64_t first, std::int64_t count,
                          std::byte* out) {
  static const MxTable table = make_mx_table();
  const std::int64_t first_block = first / kMxBlock;
  const std::int64_t blocks = ceil_div(first + count, kMxBlock) - first_block;
  const std::byte* pairs = codes.at(first_block * kMxBlock / 2, blocks * kMxBlock / 2);
  const std::byte* powers = scales.at(first_block, blocks);
  std::int64_t skip = first % kMxBlock;
  for (std::int64_t block = 0; block < blocks; ++block, skip = 0) {
    const auto& levels = table[std::to_integer<int>(powers[block])];
    std::array<std::uint16_t, kMxBlock> values;
    for (std::size_t i = 0; i < values.size(); i += 2) {
      const auto pair = std::to_integer<unsigned>(*pairs++);
      values[i] = levels[pair & 15];
      values[i + 1] = levels[pair >> 4];
    }
    const std::int64_t taken = std::min(kMxBlock - skip, count);
    std::memcpy(out, &values[skip], 2 * taken);
    out += 2 * taken;
    count -= taken;
  }
}

}  // namespace

Tensor dequantize_fp8(const Tensor& weight, const Tensor& scales, std::int64_t block_rows,
                      std::int64_t block_columns, DType dtype) {
  if (weight.dtype() != DType::kFloat8E4m3fn || weight.rank() < 2 || block_rows < 1 || block_columns < 1) {
    throw invalid("{} in blocks of {} x {} cannot be widened: only float8_e4m3fn matrices can",
                  format_type(weight.dtype(), weight.shape()), block_rows, block_columns);
  }
  const std::int64_t rows = weight.shape().end()[-2];
  const std::int64_t columns = weight.shape().back();
  Shape grid = weight.shape();
  const std::int64_t down = grid.end()[-2] = ceil_div(rows, block_rows);
  const std::int64_t across = grid.back() = ceil_div(columns, block_columns);
  if (scales.shape() != grid || !is_wide_float(scales.dtype())) {
    throw invalid("{} in blocks of {} x {} needs the scales {}, and has {}",
                  format_type(weight.dtype(), weight.shape()), block_rows, block_columns,
                  format_type(DType::kFloat32, grid), format_type(scales.dtype(), scales.shape()));
  }
  const auto first_scale = [=](std::int64_t line) {
    return (line / rows * down + line % rows / block_rows) * across;
  };
  const auto inputs_of = [=](const Elements& values) {
    return std::pair(values, Elements{first_scale(values.first / columns),
                                      first_scale((values.end - 1) / columns) + across});
  };
  const auto dequantize = [=](Cursor& codes, Cursor& factors, std::int64_t first, std::int64_t count,
                              std::byte* out) {
    const std::byte* from = codes.at(first, count);
    for (std::int64_t done = 0; done < count;) {
      const std::int64_t line = (first + done) / columns;
      const std::byte* line_scales = factors.at(first_scale(line), across);
      std::int64_t column = (first + done) % columns;
      for (std::int64_t block = column / block_columns; column < columns && done < count; ++block) {
        float scale = 0;
        std::memcpy(&scale, line_scales + block * sizeof scale, sizeof scale);
        const std::int64_t run =
            std::min({(block + 1) * block_columns - column, columns - column, count - done});
        scale_float8(from + done, scale, dtype, out + size_of(dtype) * done, run);
        done += run;
        column += run;
      }
    }
  };
  return stored(std::make_shared<DequantizedSource>(dtype, weight.shape(), weight,
                                                    cast(scales, DType::kFloat32), dequantize, inputs_of));
}

Tensor dequantize_mxfp4(const Tensor& blocks, const Tensor& scales) {
  Shape shape = scales.shape();
  shape.push_back(kMxBlock / 2);
  if (blocks.dtype() != DType::kUint8 || scales.dtype() != DType::kUint8 || scales.rank() == 0 ||
      blocks.shape() != shape) {
    throw invalid(
        "MXFP4 needs blocks of uint8[..., n, 16] and scales of uint8[..., n], and these are {} and {}",
        format_type(blocks.dtype(), blocks.shape()), format_type(scales.dtype(), scales.shape()));
  }
  shape.pop_back();
  shape.back() *= kMxBlock;
  return stored(std::make_shared<DequantizedSource>(DType::kBfloat16, shape, blocks, scales,
                                                    dequantize_mx_values, mx_inputs_of));
}

}  // namespace tensorferry
