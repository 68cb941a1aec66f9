#include <fmt/format.h>

#include <algorithm>

#include "core/text.h"
#include "ops/verify/comparison.h"
#include "view/lower.h"

namespace tensorferry {
namespace {

// Half a unit in the last place, for a value midway between two powers of two.
constexpr float kBfloat16Error = 0x1p-8F * 0.75F;
constexpr float kFloat16Error = 0x1p-11F * 0.75F;

// A view may have upcast the tensor, so this asks its source.
DType stored_dtype(const Tensor& tensor) { return source_of(tensor).dtype(); }

}  // namespace

float rounding_error(DType dtype) {
  return dtype == DType::kBfloat16 ? kBfloat16Error : dtype == DType::kFloat16 ? kFloat16Error : 0;
}

Noise possible_rounding(const LoadedNetwork& loaded, const LoadedNetwork* other, DType precision,
                        Exact exact) {
  Noise noise{.activations = rounding_error(precision)};
  if (exact == Exact::kAll) return noise;
  const bool was_rounded = loaded.was_rounded || (other != nullptr && other->was_rounded);
  for (const auto& [name, tensor] : loaded.network->tensors()) {
    const DType dtype = stored_dtype(tensor);
    std::optional<DType> original = loaded.original_dtype;
    if (other != nullptr) {
      const auto twin = other->network->tensors().find(name);
      original = twin == other->network->tensors().end() ? dtype : stored_dtype(twin->second);
    }
    // A folded weight is rounded on its way to MaxText even if its dtype stays.
    if (!loaded.folded.contains(name) && (exact == Exact::kUnfolded || (original == dtype && !was_rounded)))
      continue;
    const float error = std::max(rounding_error(dtype), other != nullptr ? rounding_error(*original) : 0);
    if (error > 0) noise.weights[name] = error;
  }
  return noise;
}

std::string describe(const Noise& noise) {
  const auto name = [](float error) {
    return name_of(error == kBfloat16Error ? DType::kBfloat16 : DType::kFloat16);
  };
  if (noise.activations > 0)
    return fmt::format("a reference that was computed in {}", name(noise.activations));
  const auto coarsest =
      std::ranges::max_element(noise.weights, {}, [](const auto& entry) { return entry.second; });
  return fmt::format("{} rounded to {}", counted(std::ssize(noise.weights), "weight"),
                     name(coarsest->second));
}

}  // namespace tensorferry
