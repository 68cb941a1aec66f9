#include "view/dequantize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <mutex>
#include <optional>

#include "core/error.h"
#include "kernel/quantize.h"
#include "kernel/values.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry {
namespace {

using Codes = BlockCodes::Kind;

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
class ScaleCursor {
 public:
  explicit ScaleCursor(const Tensor& tensor) : flat_(flattened(tensor)) {
    // A checksummed chunk is read in full however little is wanted, and a request is slow, so read further
    // ahead.
    const Source& source = source_of(tensor);
    const bool is_random = source.access() == Source::Access::kRandom && !source.is_remote();
    read_ahead_ = (is_random ? 16 * kKiB : 512 * kKiB) / size_of(tensor.dtype());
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

bool is_exponent(DType dtype) { return dtype == DType::kFloat8E8m0fnu || dtype == DType::kUint8; }

std::int64_t codes_per_element(const BlockCodes& parts) {
  return parts.kind == Codes::kFloat8 ? 1 : 2 * size_of(parts.codes.dtype());
}

Grid grid_of_values(const BlockCodes& parts) {
  Grid grid = source_of(parts.codes).grid();
  grid.shape.back() *= codes_per_element(parts);
  grid.cell.back() *= codes_per_element(parts);
  return grid;
}

bool is_stored_array(const Tensor& tensor) {
  const std::vector<const Source*> sources = sources_of(tensor);
  if (sources.size() != 1 || sources[0]->dtype() != tensor.dtype() ||
      sources[0]->grid().shape != tensor.shape())
    return false;
  const Shape distances = stored_distances(tensor);
  const Shape strides = strides_of(tensor.shape());
  return std::ranges::equal(distances, strides, [](auto a, auto b) { return a == 0 || a == b; });
}

NibblePairs make_pairs(Codes kind, float factor) {
  const auto number = [&](int code) {
    if (kind == Codes::kInt4) return static_cast<float>(code - 8);
    const auto bits = static_cast<std::byte>(code == 8 && kind == Codes::kFloat4WithOneZero ? 0 : code);
    return static_cast<float>(value_at(&bits, DType::kFloat4E2m1fn, 0).first);
  };
  NibblePairs pairs;
  for (int byte = 0; byte < 256; ++byte)
    pairs[byte] = {number(byte % 16) * factor, number(byte / 16) * factor};
  return pairs;
}

// The largest exponent stands for 2^128, which float32 cannot hold. So the numbers of float4 are doubled
// where the scales are exponents, and the scales are halved.
bool halves_scales(const BlockCodes& parts) {
  return parts.kind == Codes::kFloat4 && is_exponent(parts.scales.dtype());
}

const NibblePairs& pairs_for(const BlockCodes& parts) {
  static const std::array all{make_pairs(Codes::kFloat4, 2), make_pairs(Codes::kInt4, 1),
                              make_pairs(Codes::kFloat4, 1), make_pairs(Codes::kFloat4WithOneZero, 1)};
  return all.at(halves_scales(parts) ? 0 : static_cast<std::size_t>(parts.kind));
}

using ByteNumbers = std::array<float, 256>;

// Returns what each scale of one byte stands for.
const ByteNumbers& byte_scales_for(const BlockCodes& parts) {
  static const std::array<ByteNumbers, 3> all = [] {
    std::array<ByteNumbers, 3> tables{};
    for (int code = 0; code < 256; ++code) {
      const auto bits = static_cast<std::byte>(code);
      tables[0][code] = static_cast<float>(value_at(&bits, DType::kFloat8E4m3fn, 0).first);
      tables[1][code] = static_cast<float>(value_at(&bits, DType::kFloat8E8m0fnu, 0).first);
      tables[2][code] = std::ldexp(1.0F, code - 128);
    }
    return tables;
  }();
  return all.at(halves_scales(parts) ? 2 : is_exponent(parts.scales.dtype()) ? 1 : 0);
}

Shape joined(Shape sizes) {
  sizes.end()[-2] *= sizes.back();
  sizes.pop_back();
  return sizes;
}

Grid joined_grid(const Grid& grid) { return {joined(grid.shape), joined(grid.cell)}; }

// Finds the scales of a chunk's values. Rows whose blocks follow each other are joined, which makes the runs
// long.
class BlockGeometry {
 public:
  BlockGeometry(Grid grid, Shape block, std::int64_t chunk) : block_(std::move(block)) {
    while (block_.size() > 1 && block_.end()[-2] == 1 && grid.cell.back() == grid.shape.back() &&
           grid.shape.back() % block_.back() == 0) {
      grid = joined_grid(grid);
      block_ = joined(block_);
    }
    box_ = grid.box(chunk);
    cell_ = grid.cell;
    strides_ = strides_of(Grid{grid.shape, block_}.counts());
  }

  // A part of one row.
  struct Run {
    Elements scales;
    std::int64_t count;
    std::int64_t phase;  // how many values of the first block come before it
  };

  [[nodiscard]] std::int64_t group() const { return block_.back(); }

  // Returns the first run of `values`, which count from the start of the chunk.
  [[nodiscard]] Run first_run(const Elements& values) const {
    const Shape point = point_at(values.first);
    const std::int64_t count =
        std::min(values.end - values.first, cell_.back() - values.first % cell_.back());
    const std::int64_t phase = point.back() % group();
    std::int64_t first = 0;
    for (std::size_t axis = 0; axis < point.size(); ++axis) first += share(axis, point[axis]);
    return {{first, first + ceil_div(phase + count, group())}, count, phase};
  }

  // Returns a range that holds all the scales of `values`.
  [[nodiscard]] Elements scales_of(const Elements& values) const {
    const Shape first = point_at(values.first);
    const Shape last = point_at(values.end - 1);
    Elements scales{0, 1};
    bool has_wrapped = false;
    for (std::size_t axis = 0; axis < first.size(); ++axis) {
      const std::int64_t edge = box_.origin[axis] + box_.shape[axis] - 1;
      scales.first += share(axis, has_wrapped ? box_.origin[axis] : std::min(first[axis], edge));
      scales.end += share(axis, has_wrapped ? edge : std::min(last[axis], edge));
      has_wrapped = has_wrapped || first[axis] != last[axis];
    }
    return scales;
  }

 private:
  [[nodiscard]] Shape point_at(std::int64_t value) const {
    Shape point = box_.origin;
    for (std::size_t axis = point.size(); axis-- > 0; value /= cell_[axis])
      point[axis] += value % cell_[axis];
    return point;
  }

  [[nodiscard]] std::int64_t share(std::size_t axis, std::int64_t index) const {
    return index / block_[axis] * strides_[axis];
  }

  Shape block_;
  Box box_;
  Shape cell_;
  Shape strides_;  // of the scales
};

class DequantizedSource final : public Source {
 public:
  DequantizedSource(BlockCodes parts, DType dtype)
      : Source(source_of(parts.codes).name(), dtype, grid_of_values(parts), source_of(parts.codes).access()),
        parts_(std::move(parts)),
        codes_(source_of(parts_.codes)) {}

  [[nodiscard]] const BlockCodes& parts() const { return parts_; }
  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t chunk) const override;

  void locate(std::int64_t chunk, std::int64_t offset, std::int64_t length,
              std::vector<Extent>& out) const override {
    const Elements values = values_in(offset, length);
    const auto [first, end] = elements_of(values);
    // The reader takes turns between the two. If it is streamed, only what comes last can stay in reach.
    locate_elements(parts_.scales, BlockGeometry(grid(), parts_.block, chunk).scales_of(values), out);
    codes_.locate(chunk, first * size_of(codes_.dtype()), (end - first) * size_of(codes_.dtype()), out);
  }

  [[nodiscard]] bool is_remote() const override { return codes_.is_remote(); }
  [[nodiscard]] bool has(std::int64_t chunk) const override { return codes_.has(chunk); }

  [[nodiscard]] std::int64_t survey() const override {
    std::int64_t filled = 0;
    for (const Tensor& input : {parts_.codes, parts_.scales, parts_.global}) {
      if (!input) continue;
      for (const Source* source : sources_of(input)) filled += source->survey();
    }
    return filled;
  }

  [[nodiscard]] Elements values_in(std::int64_t offset, std::int64_t length) const {
    return {offset / size_of(dtype()), (offset + length) / size_of(dtype())};
  }

  // Returns the stored elements that hold the codes of `values`.
  [[nodiscard]] Elements elements_of(const Elements& values) const {
    const std::int64_t codes = codes_per_element(parts_);
    return {values.first / codes, ceil_div(values.end, codes)};
  }

  // The global scale is read once, since it may cost a request.
  [[nodiscard]] float global_scale() const {
    if (!parts_.global) return 1;
    const std::scoped_lock lock(mutex_);
    if (!global_scale_)
      global_scale_ = value_at(read_tensor(parts_.global).data(), parts_.global.dtype(), 0).first;
    return *global_scale_;
  }

 private:
  BlockCodes parts_;
  const Source& codes_;
  mutable std::mutex mutex_;  // guards global_scale_
  mutable std::optional<float> global_scale_;
};

class DequantizingReader final : public ChunkReader {
 public:
  DequantizingReader(const DequantizedSource& source, std::int64_t chunk)
      : source_(source),
        parts_(source.parts()),
        geometry_(source.grid(), parts_.block, chunk),
        global_scale_(source.global_scale()),
        element_size_(size_of(parts_.codes.dtype())),
        codes_(source_of(parts_.codes).open(chunk)),
        scales_(size_of(parts_.scales.dtype()) > 1 ? cast(parts_.scales, DType::kFloat32) : parts_.scales) {
    scales_.stop_at(geometry_.scales_of({0, volume(source.grid().cell)}).end);
  }

  void expect(std::int64_t offset, std::int64_t length) override {
    const Elements values = source_.values_in(offset, length);
    const Elements elements = source_.elements_of(values);
    const std::int64_t first = std::max(elements.first, held_.end);
    if (first < elements.end) codes_->expect(first * element_size_, (elements.end - first) * element_size_);
    scales_.stop_at(geometry_.scales_of(values).end);
  }

  void read(std::int64_t offset, MutableBytes out) override {
    const DType dtype = source_.dtype();
    for (std::int64_t done = 0; done < std::ssize(out);) {
      Elements values = source_.values_in(offset + done, std::min(kWindowBytes, std::ssize(out) - done));
      hold(source_.elements_of(values));
      while (values.first < values.end) {
        const BlockGeometry::Run run = geometry_.first_run(values);
        write_run(run, values.first - held_.first * codes_per_element(parts_), &out[done]);
        values.first += run.count;
        done += run.count * size_of(dtype);
      }
    }
  }

  void finish() override { codes_->finish(); }

 private:
  // A read may start inside the last element of the one before, which the codes' reader cannot give again.
  void hold(const Elements& wanted) {
    const std::int64_t bytes = (wanted.end - wanted.first) * element_size_;
    const std::int64_t kept = wanted.first < held_.end ? element_size_ : 0;
    buffer_.resize(std::max<std::size_t>(buffer_.size(), bytes));
    if (kept > 0) std::memmove(buffer_.data(), &buffer_[(wanted.first - held_.first) * element_size_], kept);
    if (bytes > kept)
      codes_->read(wanted.first * element_size_ + kept, MutableBytes(buffer_).subspan(kept, bytes - kept));
    held_ = wanted;
  }

  void load_factors(const Elements& scales) {
    if (scales.first == loaded_.first && scales.end == loaded_.end) return;
    factors_.resize(scales.end - scales.first);
    const std::byte* stored = scales_.at(scales.first, std::ssize(factors_));
    if (size_of(parts_.scales.dtype()) > 1) {
      std::memcpy(factors_.data(), stored, factors_.size() * sizeof(float));
    } else {
      const ByteNumbers& numbers = byte_scales_for(parts_);
      for (float& factor : factors_) factor = numbers[std::to_integer<int>(*stored++)];
    }
    if (parts_.global) {
      for (float& factor : factors_)
        factor = parts_.global_divides ? factor / global_scale_ : factor * global_scale_;
    }
    loaded_ = scales;
  }

  // `first` is the place of the run's first code in the buffer.
  void write_run(const BlockGeometry::Run& run, std::int64_t first, std::byte* out) {
    const DType dtype = source_.dtype();
    const std::int64_t group = geometry_.group();
    load_factors(run.scales);
    if (parts_.kind != Codes::kFloat8) {
      return scale_nibbles({buffer_.data(), first, run.count, factors_.data(), group, run.phase},
                           pairs_for(parts_), dtype, out);
    }
    for (std::int64_t block = 0, done = 0; done < run.count; ++block) {
      const std::int64_t end = std::min((block + 1) * group - run.phase, run.count);
      scale_float8(&buffer_[first + done], factors_[block], dtype, out + done * size_of(dtype), end - done);
      done = end;
    }
  }

  const DequantizedSource& source_;
  const BlockCodes& parts_;
  BlockGeometry geometry_;
  float global_scale_;
  std::int64_t element_size_;
  std::unique_ptr<ChunkReader> codes_;
  Elements held_;  // the elements that `buffer_` starts with
  std::vector<std::byte> buffer_;
  ScaleCursor scales_;
  Elements loaded_;  // the scales that `factors_` stands for
  std::vector<float> factors_;
};

std::unique_ptr<ChunkReader> DequantizedSource::open(std::int64_t chunk) const {
  return std::make_unique<DequantizingReader>(*this, chunk);
}

// A stored array with its last two axes joined into one. Its chunks span the last axis.
class JoinedRows final : public Source {
 public:
  explicit JoinedRows(const Tensor& array)
      : Source(source_of(array).name(), array.dtype(), joined_grid(source_of(array).grid()),
               source_of(array).access()),
        array_(array),
        source_(source_of(array)) {}

  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t chunk) const override {
    return source_.open(chunk);
  }
  void locate(std::int64_t chunk, std::int64_t offset, std::int64_t length,
              std::vector<Extent>& out) const override {
    source_.locate(chunk, offset, length, out);
  }
  [[nodiscard]] bool is_remote() const override { return source_.is_remote(); }
  [[nodiscard]] bool has(std::int64_t chunk) const override { return source_.has(chunk); }
  [[nodiscard]] std::int64_t survey() const override { return source_.survey(); }

 private:
  Tensor array_;
  const Source& source_;
};

}  // namespace

Tensor dequantize(BlockCodes parts, DType dtype) {
  const Tensor& codes = parts.codes;
  const std::string type = format_type(codes.dtype(), codes.shape());
  const bool has_codes = parts.kind == Codes::kFloat8
                             ? codes.dtype() == DType::kFloat8E4m3fn
                             : info(codes.dtype()).bits >= 8 && codes.dtype() <= DType::kUint64;
  if (!has_codes || codes.rank() == 0 || parts.block.size() != codes.shape().size() ||
      std::ranges::any_of(parts.block, [](std::int64_t side) { return side < 1; }) || !is_stored_array(codes))
    throw invalid("{} in blocks of {} cannot be dequantized", type, format_shape(parts.block));
  const Shape shape = grid_of_values(parts).shape;
  checked_bytes(dtype, shape);
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    parts.block[axis] = std::clamp<std::int64_t>(shape[axis], 1, parts.block[axis]);
  const Shape blocks = Grid{shape, parts.block}.counts();
  const DType scale = parts.scales.dtype();
  if (parts.scales.shape() != blocks) {
    throw invalid("{} in blocks of {} needs the scales {}, and has {}", type, format_shape(parts.block),
                  format_shape(blocks), format_type(scale, parts.scales.shape()));
  }
  if (!is_wide_float(scale) && scale != DType::kFloat8E4m3fn && !is_exponent(scale))
    throw invalid("its scales are {}, and must be floats or exponents", name_of(scale));
  if (parts.global && (volume(parts.global.shape()) != 1 || !is_wide_float(parts.global.dtype()))) {
    throw invalid("its global scale is {}, and must be one float",
                  format_type(parts.global.dtype(), parts.global.shape()));
  }
  return stored(std::make_shared<DequantizedSource>(std::move(parts), dtype));
}

const BlockCodes* codes_of(const Tensor& tensor) {
  const auto* source = dynamic_cast<const DequantizedSource*>(&source_of(tensor));
  return source != nullptr && is_stored_array(tensor) ? &source->parts() : nullptr;
}

Tensor dequantize_fp8(const Tensor& weight, const Tensor& scales, std::int64_t block_rows,
                      std::int64_t block_columns, DType dtype) {
  if (weight.rank() < 2) throw invalid("a packed weight needs two axes");
  Shape block(weight.rank(), 1);
  block.end()[-2] = block_rows;
  block.back() = block_columns;
  return dequantize({Codes::kFloat8, weight, scales, block}, dtype);
}

Tensor dequantize_mxfp4(const Tensor& blocks, const Tensor& scales) {
  constexpr std::int64_t kGroup = 32;
  Shape shape = scales.shape();
  shape.push_back(kGroup / 2);
  if (blocks.dtype() != DType::kUint8 || scales.dtype() != DType::kUint8 || scales.rank() == 0 ||
      blocks.shape() != shape) {
    throw invalid(
        "MXFP4 needs blocks of uint8[..., n, 16] and scales of uint8[..., n], and these are {} and {}",
        format_type(blocks.dtype(), blocks.shape()), format_type(scales.dtype(), scales.shape()));
  }
  Shape block(shape.size(), 1);
  block.back() = kGroup;
  // An adapter is merged into a stored array, which should therefore have the weight's own shape.
  if (is_stored_array(blocks) && source_of(blocks).grid().cell.back() == shape.back()) {
    return dequantize({Codes::kFloat4, stored(std::make_shared<JoinedRows>(blocks)), scales, joined(block)},
                      DType::kBfloat16);
  }
  shape.back() = 1;
  const Tensor values = dequantize({Codes::kFloat4, blocks, reshape(scales, shape), block}, DType::kBfloat16);
  return reshape(values, joined(values.shape()));
}

}  // namespace tensorferry
