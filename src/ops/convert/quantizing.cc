#include "ops/convert/quantizing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/lists.h"
#include "core/names.h"
#include "core/text.h"
#include "engine/magnitudes.h"
#include "engine/run.h"
#include "engine/subset.h"
#include "view/gather.h"

namespace tensorferry {
namespace {

using safetensors::QuantizingWriter;

constexpr std::size_t kReportedErrors = 10;

// Encodes a writer's units, and compares them with `found` in place of writing them.
class ComparedUnits final : public Subset {
 public:
  ComparedUnits(QuantizingWriter& writer, std::vector<std::int64_t> all, const Tensors& found)
      : Subset(writer, std::move(all)), writer_(writer), found_(found) {}

  [[nodiscard]] int writers() const override { return 0; }
  [[nodiscard]] bool is_remote() const override { return false; }

  void write(std::int64_t number, Bytes encoded) override {
    for (const auto& [tensor, slab, offset, bytes] : writer_.pieces_of(number)) {
      std::vector<std::byte> stored(bytes);
      read_box(found_.at(tensor->name), tensor->slabs.box(slab), stored.data());
      if (!std::ranges::equal(stored, encoded.subspan(offset, bytes)))
        throw mismatch("{} differs", printable(tensor->name));
    }
  }

 private:
  const QuantizingWriter& writer_;
  const Tensors& found_;
};

}  // namespace

void settle_scheme(ConvertOptions& options) {
  if (options.scheme.empty()) return;
  std::ignore = weight_scheme_named(options.scheme);
  if (options.to.value_or(Target::kHuggingFace) != Target::kHuggingFace) {
    throw advise(invalid("--scheme writes a Hugging Face model, and not --to {}",
                         name_of(options.to.value_or(Target::kHuggingFace), options.library)),
                 {}, "leave out --to. MaxText's -fp8 models are converted from such a model, in FP8_BLOCK");
  }
  options.to = Target::kHuggingFace;
}

void measure_for_units(QuantizingWriter& writer, std::span<const std::int64_t> units, Resources resources) {
  resources.progress = {};
  const std::vector<std::size_t> needed = writer.unmeasured(units);
  const std::vector<float> largest =
      largest_magnitudes(mapped(needed, [&](std::size_t i) { return writer.tensors()[i]; }), resources);
  for (std::size_t i = 0; i < needed.size(); ++i) writer.set_largest(needed[i], largest[i]);
}

void describe_stored(const QuantizingWriter& writer, ConvertReport& report) {
  report.scheme = writer.scheme().name;
  report.tensors = std::ssize(writer.stored());
  report.bytes = 0;
  for (const QuantizingWriter::Stored& tensor : writer.stored())
    report.bytes += volume(tensor.slabs.shape) * size_of(tensor.dtype);
}

std::vector<QuantizedWeight> largest_errors(const QuantizingWriter& writer) {
  std::vector<QuantizedWeight> weights;
  for (std::size_t i = 0; i < writer.tensors().size(); ++i) {
    if (!writer.is_quantized(i)) continue;
    const double error = writer.relative_error(i);
    weights.push_back({writer.names()[i], std::isnan(error) ? HUGE_VAL : error});
  }
  std::ranges::stable_sort(weights, std::greater<>(), &QuantizedWeight::relative_error);
  weights.resize(std::min(weights.size(), kReportedErrors));
  return weights;
}

bool holds_quantized(const Tree& found, QuantizingWriter& writer, const Resources& resources) {
  Tensors tensors;
  for (const Leaf& leaf : found) tensors.emplace(join(leaf.path), leaf.tensor);
  const auto is_there = [&](const QuantizingWriter::Stored& wanted) {
    const auto tensor = tensors.find(wanted.name);
    return tensor != tensors.end() && tensor->second && tensor->second.dtype() == wanted.dtype &&
           tensor->second.shape() == wanted.slabs.shape;
  };
  if (tensors.size() != writer.stored().size() || !std::ranges::all_of(writer.stored(), is_there))
    return false;
  std::vector<std::int64_t> all(writer.unit_count());
  std::iota(all.begin(), all.end(), 0);
  measure_for_units(writer, all, resources);
  ComparedUnits units(writer, all, tensors);
  return !refusal_of([&] { run(units, make_plan(units, resources), resources); });
}

}  // namespace tensorferry
