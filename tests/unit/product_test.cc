// The products of the forward pass. Small whole numbers keep every sum exact, whatever its order.
#include "kernel/product.h"

#include <algorithm>
#include <bit>

#include "instruction_sets.h"
#include "samples.h"

namespace tensorferry {
namespace {

std::vector<float> whole_numbers(std::int64_t count, Random& random) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random.between(-9, 9));
  return values;
}

TEST(Product, APanelGivesItsOutputsAndTouchesNoOthers) {
  Random random(1);
  for (const std::int64_t rows : {1, 2, 3, 5, 6, 7, 12, 13, 23, 97, 98}) {
    const std::int64_t inputs = random.pick({1, 127, 128, 129, 260});
    const std::int64_t outputs = random.pick({1, 17, 32});
    SCOPED_TRACE(testing::Message() << rows << " x " << inputs << " x " << outputs);
    const std::vector<float> strips = whole_numbers(round_up(inputs, kStripWidth) * rows, random);
    const std::vector<float> wide = whole_numbers(inputs * kPanelWidth, random);
    std::vector<std::uint16_t> narrow(wide.size());
    std::ranges::transform(wide, narrow.begin(),
                           [](float x) { return std::bit_cast<std::uint32_t>(x) >> 16; });

    constexpr std::int64_t kOutStride = kPanelWidth + 3;
    const std::vector<float> before(rows * kOutStride, 0.5F);
    std::vector<float> wanted = before;
    for (std::int64_t i = 0; i < rows * outputs; ++i) {
      const std::int64_t row = i / outputs;
      float& sum = wanted[row * kOutStride + i % outputs] = 0;
      for (std::int64_t k = 0; k < inputs; ++k) {
        sum += strips[(k / kStripWidth * rows + row) * kStripWidth + k % kStripWidth] *
               wide[k * kPanelWidth + i % outputs];
      }
    }
    const auto expect = [&](const auto& panel, DType dtype) {
      std::vector<float> out = before;
      multiply_panel({strips.data(), rows, inputs, std::as_bytes(std::span(panel)).data(), dtype, out.data(),
                      kOutStride, outputs});
      EXPECT_EQ(out, wanted) << name_of(dtype);
    };
    on_every_target([&] {
      expect(wide, DType::kFloat32);
      expect(narrow, DType::kBfloat16);
    });
  }
}

TEST(Product, DotsAndWeightedSumsReachTheEndOfEachVector) {
  Random random(2);
  for (const std::int64_t size : {1, 3, 4, 15, 16, 37}) {
    constexpr std::int64_t kCount = 5;
    const std::int64_t stride = size + 2;
    const std::vector<float> data = whole_numbers(kCount * stride, random);
    const std::vector<float> x = whole_numbers(size, random);
    const std::vector<float> weights = whole_numbers(kCount, random);
    std::vector<float> dots(kCount);
    std::vector<float> sum(size);
    for (std::int64_t i = 0; i < kCount; ++i) {
      for (std::int64_t k = 0; k < size; ++k) {
        dots[i] += data[i * stride + k] * x[k];
        sum[k] += data[i * stride + k] * weights[i];
      }
    }
    on_every_target([&] {
      std::vector<float> out(kCount, 0.5F);
      dot_each({data.data(), kCount, size, stride}, x.data(), out.data());
      EXPECT_EQ(out, dots) << size;
      out.assign(size, 0.5F);
      weighted_sum({data.data(), kCount, size, stride}, weights.data(), out.data());
      EXPECT_EQ(out, sum) << size;
    });
  }
}

}  // namespace
}  // namespace tensorferry
