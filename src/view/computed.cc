#include "view/computed.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>

#include "core/error.h"
#include "core/text.h"
#include "kernel/values.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry {
namespace {

// Writes `count` values, from element `first` on.
using Computation = std::function<void(std::int64_t first, std::int64_t count, std::byte* out)>;

class ComputingReader final : public ChunkReader {
 public:
  ComputingReader(const Computation& compute, std::int64_t size) : compute_(compute), size_(size) {}

  void read(std::int64_t offset, MutableBytes out) override {
    for (std::int64_t done = 0; done < std::ssize(out); done += kWindowBytes)
      compute_((offset + done) / size_, std::min(kWindowBytes, std::ssize(out) - done) / size_, &out[done]);
  }

 private:
  const Computation& compute_;
  std::int64_t size_;  // bytes per value
};

// It has the name and the shape of its first input.
class ComputedSource final : public Source {
 public:
  ComputedSource(DType dtype, std::vector<Tensor> inputs, Computation compute)
      : Source(source_of(inputs[0]).name(), dtype, one_cell(inputs[0].shape()), Access::kRandom),
        inputs_(std::move(inputs)),
        compute_(std::move(compute)) {}

  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t /*chunk*/) const override {
    return std::make_unique<ComputingReader>(compute_, size_of(dtype()));
  }

  [[nodiscard]] bool is_remote() const override { return source_of(inputs_[0]).is_remote(); }

  [[nodiscard]] std::int64_t survey() const override {
    std::int64_t filled = 0;
    for (const Tensor& input : inputs_) {
      for (const Source* source : sources_of(input)) filled += source->survey();
    }
    return filled;
  }

 private:
  std::vector<Tensor> inputs_;
  Computation compute_;
};

template <class Element>
std::vector<Element> read_run(const Tensor& tensor, std::int64_t first, std::int64_t count) {
  std::vector<Element> run(count * size_of(tensor.dtype()) / sizeof(Element));
  read_box(reshape(tensor, {volume(tensor.shape())}), {{first}, {count}},
           std::as_writable_bytes(std::span(run)).data());
  return run;
}

// Returns false if a Number cannot hold `value`.
template <class Number>
bool store_exactly(double value, std::byte* out) {
  // Past 2^53 the double may itself be rounded.
  if (std::isnan(value) || std::abs(value) >= (std::is_same_v<Number, std::int32_t> ? 0x1p31 : 0x1p53))
    return false;
  const auto number = static_cast<Number>(value);
  std::memcpy(out, &number, sizeof number);
  return static_cast<double>(number) == value;
}

}  // namespace

Tensor cast_exactly(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  const auto is_index = [](DType some) { return some == DType::kInt32 || some == DType::kInt64; };
  if (!(is_index(tensor.dtype()) || is_wide_float(tensor.dtype())) ||
      !(is_index(dtype) || dtype == DType::kFloat32))
    throw invalid("{} cannot be converted to {}", format_type(tensor.dtype(), tensor.shape()),
                  name_of(dtype));
  const auto store = dtype == DType::kInt32   ? store_exactly<std::int32_t>
                     : dtype == DType::kInt64 ? store_exactly<std::int64_t>
                                              : store_exactly<float>;
  const auto compute = [=](std::int64_t first, std::int64_t count, std::byte* out) {
    const auto run = read_run<std::byte>(tensor, first, count);
    for (std::int64_t i = 0; i < count; ++i) {
      const double value = value_at(run.data(), tensor.dtype(), i).first;
      if (store(value, out + i * size_of(dtype))) continue;
      throw invalid("{} is a table of whole numbers, and has {} at position {}, which {} cannot hold",
                    printable(source_of(tensor).name()), value, first + i, name_of(dtype));
    }
  };
  return stored(std::make_shared<ComputedSource>(dtype, std::vector{tensor}, compute));
}

Tensor multiply_rows(const Tensor& tensor, const Tensor& factors) {
  if (tensor.rank() == 0 || volume(tensor.shape()) == 0 || factors.shape() != Shape{tensor.shape()[0]}) {
    throw invalid("the rows of {} cannot be multiplied by {}", format_type(tensor.dtype(), tensor.shape()),
                  format_type(factors.dtype(), factors.shape()));
  }
  const auto compute = [values = cast(tensor, DType::kFloat32), gains = cast(factors, DType::kFloat32),
                        width = volume(tensor.shape()) / tensor.shape()[0]](
                           std::int64_t first, std::int64_t count, std::byte* out) {
    const std::int64_t top = first / width;
    const auto by_row = read_run<float>(gains, top, ceil_div(first + count, width) - top);
    auto run = read_run<float>(values, first, count);
    for (std::int64_t i = 0; i < count; ++i) run[i] *= by_row[(first + i) / width - top];
    std::memcpy(out, run.data(), run.size() * sizeof(float));
  };
  return stored(std::make_shared<ComputedSource>(DType::kFloat32, std::vector{tensor, factors}, compute));
}

}  // namespace tensorferry
