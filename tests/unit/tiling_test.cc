// The pieces that tensors are cut into, on real models' shapes and awkward ones.
#include "format/tiling.h"

#include <gtest/gtest.h>

#include <array>

#include "samples.h"
#include "view/views.h"

namespace tensorferry {
namespace {

// Kernels as MaxText stacks them.
const std::vector<Shape> kKernels{{151936, 2560},       {2560, 151936},      {2560, 36, 9728},
                                  {9728, 36, 2560},     {576, 30, 1536},     {49152, 576},
                                  {1024, 28, 3072},     {16384, 126, 53248}, {256, 58, 7168, 2048},
                                  {128, 48, 768, 2048}, {32, 36, 128, 2560}, {201088, 2880}};

const std::vector<Shape> kAwkward{{},
                                  {1},
                                  {1'000'003},
                                  {2'147'483'647},
                                  {50257, 769},
                                  {10007, 10009},
                                  {1, 5'000'011},
                                  {5'000'011, 1},
                                  {3, 700'001},
                                  {700'001, 3},
                                  {2560, 36, 32, 128},
                                  {7, 11, 13, 17, 19, 23},
                                  {2, 2, 40'000'003},
                                  {9, 1'000'003, 2},
                                  {384, 61, 7168, 2048},
                                  {9, 30, 64, 576},
                                  {36, 40, 128, 4608}};

// Each shape as it is stored, transposed, and stacked from layers that are each stored on their own.
void for_each_tensor(const std::vector<Shape>& shapes, const std::function<void(const Tensor&)>& test) {
  for (const Shape& shape : shapes) {
    for (const DType dtype : {DType::kInt8, DType::kBfloat16, DType::kFloat32}) {
      SCOPED_TRACE(format_type(dtype, shape));
      test(zeros(dtype, shape));
      std::vector<int> reversed(shape.size());
      for (std::size_t i = 0; i < shape.size(); ++i) reversed[i] = static_cast<int>(shape.size() - 1 - i);
      test(transpose(zeros(dtype, {shape.rbegin(), shape.rend()}), reversed));
      if (shape.size() < 3 || shape[1] > 200) continue;
      Shape layer = shape;
      layer.erase(layer.begin() + 1);
      std::vector<Tensor> layers(shape[1]);
      for (Tensor& tensor : layers) tensor = zeros(dtype, layer);
      test(stack(layers, 1));
    }
  }
}

void expect_bounded_tiles(const Tensor& tensor) {
  const Grid tiles = tiles_for(tensor);
  const std::int64_t bytes = volume(tiles.cell) * size_of(tensor.dtype());
  EXPECT_LE(bytes, 8 * kMiB) << format_shape(tiles.cell);
  EXPECT_GE(bytes, std::min(kMiB / 2, tensor.bytes())) << format_shape(tiles.cell);
  // Tiles at the edges are stored padded.
  EXPECT_LE(tiles.size() * bytes, tensor.bytes() * 11 / 10) << format_shape(tiles.cell);
}

TEST(Tiles, AreAboutOneToEightMiBWithLittlePadding) {
  for (const auto& shapes : {kKernels, kAwkward}) for_each_tensor(shapes, expect_bounded_tiles);
}

TEST(Tiles, AnEighthOfTheFirstOrLastAxisReadsAboutAnEighth) {
  for_each_tensor(kKernels, [](const Tensor& tensor) {
    // A smaller tensor has too few tiles to be cut eight ways twice.
    if (tensor.bytes() < 64 * kMiB) return;
    const Grid tiles = tiles_for(tensor);
    for (const int axis : {0, tensor.rank() - 1}) {
      const std::int64_t share = tiles.shape[axis] / 8;
      const std::int64_t cell = tiles.cell[axis];
      std::int64_t read = 0;
      for (std::int64_t start = 0; start < tiles.shape[axis]; start += share)
        read += round_up(start + share, cell) - start / cell * cell;
      EXPECT_LE(read, tiles.shape[axis] * 5 / 4) << "axis " << axis << " of " << format_shape(tiles.cell);
    }
  });
}

void expect_bounded_slabs(const Tensor& tensor) {
  const Grid slabs = slabs_for(tensor);
  EXPECT_LE(volume(slabs.cell) * size_of(tensor.dtype()), 8 * kMiB) << format_shape(slabs.cell);
  // The sidecar records only the volume.
  EXPECT_EQ(slab_shape(slabs.shape, volume(slabs.cell)), slabs.cell);
  EXPECT_LE(slabs.size(), 1 + tensor.bytes() / (128 * kKiB)) << format_shape(slabs.cell);
}

TEST(Slabs, AreUnbrokenRunsOfAtMostEightMiB) {
  for (const auto& shapes : {kKernels, kAwkward}) for_each_tensor(shapes, expect_bounded_slabs);
}

TEST(Slabs, EndWhereTheChunksOfTheSourceEnd) {
  for (const std::int64_t rows : {1, 7, 160, 1000, 2374, 9600}) {
    const Grid chunks{{16 * 9600, 2560}, {rows, 2560}};
    const Tensor tensor =
        stored(std::make_shared<ChunkedSource>(DType::kBfloat16, chunks, Source::Access::kCompressed, ""));
    const std::int64_t slab = slabs_for(tensor).cell[0];
    EXPECT_TRUE(slab % rows == 0 || rows % slab == 0) << slab << " rows over chunks of " << rows;
    expect_bounded_slabs(tensor);
  }
}

}  // namespace
}  // namespace tensorferry
