// The schemes that `convert --scheme` writes: their arithmetic, their tensors, and their quantization_config.
#pragma once
#include <map>
#include <string>
#include <vector>

#include "core/tensor.h"
#include "core/value.h"
#include "kernel/quantize.h"

namespace tensorferry {

struct WeightScheme {
  std::string_view name;  // llm-compressor's
  BlockRule rule;
  std::string_view format;  // compressed-tensors'
  DType code;

  // Returns whether it can quantize a matrix with that many columns.
  [[nodiscard]] bool fits(std::int64_t columns) const {
    return rule.bits() == 8 || columns % rule.columns == 0;
  }
};

[[nodiscard]] std::span<const WeightScheme> weight_schemes();
// Throws Error, with near matches, if there is no such scheme.
[[nodiscard]] const WeightScheme& weight_scheme_named(std::string_view name);

// Says which weights of a Hugging Face tree are quantized, and how they are spelled.
struct SchemePlan {
  const WeightScheme* scheme = nullptr;
  bool is_fp8_method = false;  // it is spelled `quant_method: fp8`, and not as compressed-tensors
  // Maps the name of each to the number of its set of siblings, which share a global scale.
  std::map<std::string, std::size_t, std::less<>> weights;
};

// One of the tensors that a quantized weight is stored as.
struct WeightPart {
  enum class Role : std::uint8_t { kCodes, kScales, kGlobalScale, kShape };

  Role role;
  std::string name;
  Tensor::Type type;
};

// Returns the parts of the matrix `name`: its codes, its scales, and at most one more.
[[nodiscard]] std::vector<WeightPart> parts_of_weight(const SchemePlan& plan, const std::string& name,
                                                      const Tensor& weight);

// These return a quantization_config. `kept` lists the modules that are not quantized, in that method's way.
[[nodiscard]] Value fp8_method_config(std::int64_t block, const Value::List& kept);
// Where blocks do not divide every weight's inputs, activations are quantized by token and not in groups, at
// which compressed-tensors would fail.
[[nodiscard]] Value compressed_tensors_config(const WeightScheme& scheme, const Value::List& kept,
                                              bool divides_inputs);

// transformers ignores the global scales of experts that it joins into one tensor, and loads a wrong model.
// This adds a group that applies to no module. transformers alone takes it for the experts', and so fails.
[[nodiscard]] Value with_experts_guard(const Value& quantization);
inline constexpr const char* kExpertsGuard = "stop_transformers";

}  // namespace tensorferry
