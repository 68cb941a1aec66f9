// Random chains of views, against an evaluator that moves one element at a time.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernel/checksum.h"
#include "kernel/float_bits.h"
#include "kernel/values.h"
#include "samples.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry {
namespace {

// A lazy tensor, and the bytes that it should have.
struct Known {
  Tensor tensor;
  std::string bytes;
};

// Calls visit(offset) for each point of `shape` in C order.
void for_each_point(const Shape& shape, const Shape& strides, std::int64_t offset, const auto& visit,
                    std::size_t axis = 0) {
  if (axis == shape.size()) return visit(offset);
  for (std::int64_t i = 0, size = shape[axis], stride = strides[axis]; i < size; ++i)
    for_each_point(shape, strides, offset + i * stride, visit, axis + 1);
}

std::string picked(const Known& from, const Shape& shape, const Shape& strides, std::int64_t first) {
  const std::int64_t size = size_of(from.tensor.dtype());
  std::string bytes;
  for_each_point(shape, strides, first, [&](std::int64_t at) { bytes.append(from.bytes, at * size, size); });
  return bytes;
}

std::string bytes_in_box(const Known& from, const Box& box) {
  const Shape strides = strides_of(from.tensor.shape());
  return picked(from, box.shape, strides, dot(box.origin, strides));
}

class Views : public testing::Test {
 protected:
  Known source(DType dtype, const Shape& shape, std::int64_t most_cells = 4) {
    Grid grid{shape};
    for (const std::int64_t size : shape)
      grid.cell.push_back(random_.one_in(2) ? size : random_.between(ceil_div(size, most_cells), size + 1));
    const std::int64_t size = size_of(dtype);
    const std::string chunks = random_.bytes(grid.size() * volume(grid.cell) * size);
    std::string bytes(volume(shape) * size, '\0');
    for (std::int64_t chunk = 0; chunk < grid.size(); ++chunk) {
      const Box box = grid.box(chunk);
      const Shape strides = strides_of(shape, size);
      std::string cell;
      for_each_point(box.shape, strides_of(grid.cell, size), chunk * volume(grid.cell) * size,
                     [&](std::int64_t at) { cell.append(chunks, at, size); });
      const char* next = cell.data();
      for_each_point(box.shape, strides, dot(box.origin, strides), [&](std::int64_t at) {
        std::memcpy(&bytes[at], std::exchange(next, next + size), size);
      });
    }
    const auto access = random_.pick({Source::Access::kRandom, Source::Access::kCompressed});
    return {stored(std::make_shared<ChunkedSource>(dtype, grid, access, chunks)), bytes};
  }

  Known reshaped(const Known& from) {
    Shape shape(random_.between(1, 5), 1);
    for (std::int64_t left = volume(from.tensor.shape()), factor = 2; left > 1; ++factor) {
      for (; left % factor == 0; left /= factor) shape[random_.between(0, std::ssize(shape) - 1)] *= factor;
    }
    return {reshape(from.tensor, shape), from.bytes};
  }

  Known transposed(const Known& from) {
    std::vector<int> order(from.tensor.rank());
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random_.engine);
    Shape shape;
    Shape strides;
    for (const int axis : order) {
      shape.push_back(from.tensor.shape()[axis]);
      strides.push_back(strides_of(from.tensor.shape())[axis]);
    }
    return {transpose(from.tensor, order), picked(from, shape, strides, 0)};
  }

  Known sliced(const Known& from, int axis, bool drops_axis) {
    Box box = whole(from.tensor.shape());
    const std::int64_t start = box.origin[axis] = random_.between(0, box.shape[axis] / 2);
    box.shape[axis] = drops_axis ? 1 : random_.between(1, box.shape[axis] - start);
    return {drops_axis ? take(from.tensor, axis, start)
                       : slice(from.tensor, axis, start, start + box.shape[axis]),
            bytes_in_box(from, box)};
  }

  Known joined(const Known& from, int axis, bool stacked) {
    Shape shape = from.tensor.shape();
    if (!stacked) shape[axis] = random_.between(1, shape[axis]);
    std::vector<Known> parts{from, source(from.tensor.dtype(), shape)};
    if (random_.one_in(2)) parts.push_back(from);
    std::shuffle(parts.begin(), parts.end(), random_.engine);
    const std::int64_t rows = volume({shape.begin(), shape.begin() + axis});
    std::string bytes;
    for (std::int64_t row = 0; row < rows; ++row) {
      for (const Known& part : parts)
        bytes.append(part.bytes, row * part.bytes.size() / rows, part.bytes.size() / rows);
    }
    std::vector<Tensor> tensors(parts.size());
    std::ranges::transform(parts, tensors.begin(), &Known::tensor);
    return {stacked ? stack(tensors, axis) : concat(tensors, axis), bytes};
  }

  // The kernel has tests of its own. What counts here is that fused steps give what single ones do.
  Known computed(const Known& from) {
    using enum Step::Operation;
    const DType type = random_.pick({DType::kBfloat16, DType::kFloat16, DType::kFloat32});
    const auto [tensor, step] = random_.pick<std::pair<Tensor, Step>>({
        {cast(from.tensor, type), {kNone, type, 0}},
        {multiply(from.tensor, 0.3F), {kMultiply, DType::kFloat32, 0.3F}},
        {divide(from.tensor, 7), {kDivide, DType::kFloat32, 7}},
        {add(from.tensor, 1), {kAdd, DType::kFloat32, 1}},
    });
    if (&tensor.node() == &from.tensor.node()) return from;
    std::string bytes(tensor.bytes(), '\0');
    apply_steps(bytes_of(from.bytes).data(), from.tensor.dtype(), {step}, bytes_in(bytes),
                volume(tensor.shape()));
    return {tensor, bytes};
  }

  Known any_view(const Known& from, std::int64_t most_elements) {
    const int rank = from.tensor.rank();
    const auto axis = static_cast<int>(random_.between(0, std::max(rank - 1, 0)));
    const bool may_grow = volume(from.tensor.shape()) <= most_elements / 3 && rank < 7;
    const std::int64_t choice = random_.between(0, 9);
    if (choice == 0 && rank > 0) return sliced(from, axis, false);
    if (choice == 1 && rank > 0) return sliced(from, axis, true);
    if (choice == 2 && rank > 0 && may_grow) return joined(from, axis, false);
    if (choice == 3 && may_grow) return joined(from, static_cast<int>(random_.between(0, rank)), true);
    if (choice <= 5 && is_wide_float(from.tensor.dtype())) return computed(from);
    return choice % 2 == 0 ? reshaped(from) : transposed(from);
  }

  void expect_right_boxes(const Known& known, int boxes) {
    for (int i = 0; i < boxes; ++i) {
      const Box box = i == 0 ? whole(known.tensor.shape()) : random_.box_in(known.tensor.shape());
      const std::string wanted = bytes_in_box(known, box) + "untouched";
      std::string found = std::string(volume(box.shape) * size_of(known.tensor.dtype()), '?') + "untouched";
      read_box(known.tensor, box, bytes_in(found));
      ASSERT_TRUE(found == wanted) << format_shape(box.shape) << " at " << format_shape(box.origin) << " of "
                                   << format_type(known.tensor.dtype(), known.tensor.shape());
    }
  }

  void expect_right_chains(int chains, const std::function<Shape()>& make_shape, std::int64_t most_elements) {
    for (int seed = 0; seed < chains && !HasFailure(); ++seed) {
      SCOPED_TRACE(seed);
      random_ = Random(seed);
      const DType dtype = random_.pick({DType::kUint8, DType::kInt16, DType::kBfloat16, DType::kFloat16,
                                        DType::kFloat32, DType::kFloat64, DType::kComplex128});
      Known known = source(dtype, make_shape());
      for (std::int64_t left = random_.between(1, 7); left > 0; --left)
        known = any_view(known, most_elements);
      expect_right_boxes(known, 4);
    }
  }

  Random random_{0};
};

TEST_F(Views, RandomChainsGiveWhatOneElementAtATimeDoes) {
  const auto make_shape = [&] {
    Shape shape(random_.between(0, 4));
    for (std::int64_t& size : shape) size = random_.between(1, shape.size() > 2 ? 7 : 24);
    return shape;
  };
  expect_right_chains(2000, make_shape, 2000);
}

TEST_F(Views, SoDoChainsOverChunksLargerThanAWindow) {
  expect_right_chains(
      16,
      [&] {
        return Shape{random_.between(100, 140), 6, random_.between(100, 140)};
      },
      200'000);
}

TEST_F(Views, EmptyPartsTakeNoPlace) {
  const Known part = source(DType::kInt16, {3, 4});
  const Tensor empty = slice(part.tensor, 1, 2, 2);
  EXPECT_TRUE(read_tensor(reshape(empty, {0, 5})).empty());
  expect_right_boxes({concat(std::vector{empty, slice(part.tensor, 1, 0, 1), empty, empty,
                                         slice(part.tensor, 1, 1, 4), empty},
                             1),
                      part.bytes},
                     10);
}

double value_of(const Known& known, std::int64_t i) {
  return value_at(bytes_of(known.bytes).data(), known.tensor.dtype(), i).first;
}

void append_bfloat16(std::string& bytes, float value) {
  const std::uint32_t bits = to_bfloat16(value);
  bytes.append(reinterpret_cast<const char*>(&bits), 2);
}

// Which NaN a product of two gives is up to the processor.
Known without_nans(Known known, int mask) {
  for (char& byte : known.bytes) byte = (byte & mask) == mask ? '\1' : byte;
  return {literal(known.tensor.dtype(), known.tensor.shape(), bytes_of(known.bytes)), known.bytes};
}

TEST_F(Views, Float8IsScaledByItsOwnBlockUpToTheEdges) {
  for (int turn = 0; turn < 60 && !HasFailure(); ++turn) {
    SCOPED_TRACE(turn);
    const std::int64_t most = turn == 0 ? 400 : 20;
    const std::int64_t rows = random_.between(most * 3 / 4, most);
    const std::int64_t columns = random_.between(most / 2, most);
    const Shape block{random_.between(1, 9), random_.between(1, 24)};
    const Shape grid{2, ceil_div(rows, block[0]), ceil_div(columns, block[1])};
    const Known codes = source(DType::kFloat8E4m3fn, {2, rows, columns});
    const Known scales = without_nans(source(random_.pick({DType::kFloat32, DType::kBfloat16}), grid), 0x7f);
    Known dequantized{dequantize_fp8(codes.tensor, scales.tensor, block[0], block[1])};
    for (std::int64_t i = 0; i < 2 * rows * columns; ++i) {
      const std::int64_t line = i / columns;
      const std::int64_t scale =
          (line / rows * grid[1] + line % rows / block[0]) * grid[2] + i % columns / block[1];
      const float code = from_float8_e4m3fn(static_cast<std::uint8_t>(codes.bytes[i]));
      append_bfloat16(dequantized.bytes, code * static_cast<float>(value_of(scales, scale)));
    }
    expect_right_boxes(dequantized, 4);
    expect_right_boxes(transposed(reshaped(dequantized)), 2);
  }
}

TEST_F(Views, Mxfp4IsReadFromAnyOffset) {
  for (int turn = 0; turn < 40 && !HasFailure(); ++turn) {
    SCOPED_TRACE(turn);
    const Shape shape{turn == 0 ? 5000 : random_.between(1, 5), turn == 0 ? 1 : random_.between(1, 4)};
    const Known pairs = source(DType::kUint8, {shape[0], shape[1], 16});
    const Known scales = source(DType::kUint8, shape);
    Known dequantized{dequantize_mxfp4(pairs.tensor, scales.tensor)};
    for (std::int64_t i = 0; i < 32 * volume(shape); ++i) {
      const std::byte code = bytes_of(pairs.bytes)[i / 2] >> (i % 2 * 4) & std::byte{15};
      const double level = value_at(&code, DType::kFloat4E2m1fn, 0).first;
      append_bfloat16(dequantized.bytes, std::ldexp(static_cast<float>(level),
                                                    static_cast<int>(value_of(scales, i / 32)) - 127));
    }
    expect_right_boxes(dequantized, 6);
    expect_right_boxes(transposed(reshaped(dequantized)), 2);
  }
}

}  // namespace
}  // namespace tensorferry
