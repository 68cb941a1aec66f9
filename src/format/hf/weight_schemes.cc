#include "format/hf/weight_schemes.h"

#include "core/error.h"
#include "core/lists.h"
#include "core/text.h"

namespace tensorferry {
namespace {

constexpr auto kWeightSchemes = std::to_array<WeightScheme>({
    {"FP8_BLOCK", {CodeKind::kFloat8, 128, 128}, "float-quantized", DType::kFloat8E4m3fn},
    {"FP8_DYNAMIC", {CodeKind::kFloat8, 1, 0}, "float-quantized", DType::kFloat8E4m3fn},
    {"W4A16", {CodeKind::kInt4, 1, 128}, "pack-quantized", DType::kInt4},
    {"NVFP4A16", {CodeKind::kNvFloat4, 1, 16}, "nvfp4-pack-quantized", DType::kFloat4E2m1fn},
    {"MXFP4A16", {CodeKind::kMxFloat4, 1, 32}, "mxfp4-pack-quantized", DType::kFloat4E2m1fn},
});

// Returns what compressed-tensors calls QuantizationArgs.
Value::Map quantization_args(const BlockRule& rule, const char* strategy, Value group_size, bool is_dynamic) {
  return {{"num_bits", std::int64_t{rule.bits()}},
          {"type", rule.kind == CodeKind::kInt4 ? "int" : "float"},
          {"symmetric", true},
          {"dynamic", is_dynamic},
          {"strategy", strategy},
          {"group_size", std::move(group_size)},
          {"block_structure", {}}};
}

Value config_group_of(const WeightScheme& scheme, const char* target, bool divides_inputs) {
  const BlockRule& rule = scheme.rule;
  Value::Map weights;
  Value inputs;
  if (rule.bits() == 4) {
    weights = quantization_args(rule, rule.kind == CodeKind::kNvFloat4 ? "tensor_group" : "group",
                                rule.columns, false);
    if (rule.kind != CodeKind::kInt4)
      weights["scale_dtype"] = rule.kind == CodeKind::kNvFloat4 ? "torch.float8_e4m3fn" : "torch.uint8";
  } else if (rule.columns > 0) {
    weights = quantization_args(rule, "block", {}, false);
    weights["block_structure"] = Value::List{rule.rows, rule.columns};
    inputs = divides_inputs ? quantization_args(rule, "group", rule.columns, true)
                            : quantization_args(rule, "token", {}, true);
  } else {
    weights = quantization_args(rule, "channel", {}, false);
    inputs = quantization_args(rule, "token", {}, true);
  }
  return Value::Map{{"format", std::string(scheme.format)},
                    {"targets", Value::List{target}},
                    {"weights", weights},
                    {"input_activations", inputs},
                    {"output_activations", {}}};
}

}  // namespace

std::span<const WeightScheme> weight_schemes() { return kWeightSchemes; }

const WeightScheme& weight_scheme_named(std::string_view name) {
  const auto* found = std::ranges::find(kWeightSchemes, name, &WeightScheme::name);
  if (found != kWeightSchemes.end()) return *found;
  const auto names = mapped(kWeightSchemes, [](const WeightScheme& each) { return std::string(each.name); });
  throw invalid("there is no --scheme {}; there are {}", printable(name), listed(names));
}

std::vector<WeightPart> parts_of_weight(const SchemePlan& plan, const std::string& name,
                                        const Tensor& weight) {
  using enum WeightPart::Role;
  const BlockRule& rule = plan.scheme->rule;
  const std::int64_t rows = weight.shape()[0];
  const std::int64_t columns = weight.shape()[1];
  const Shape blocks{ceil_div(rows, rule.rows), rule.columns > 0 ? ceil_div(columns, rule.columns) : 1};
  const std::string packed = name + "_packed";
  const std::string scales = name + (plan.is_fp8_method ? "_scale_inv" : "_scale");
  if (rule.kind == CodeKind::kFloat8)
    return {{kCodes, name, {DType::kFloat8E4m3fn, weight.shape()}},
            {kScales, scales, {weight.dtype(), blocks}}};
  if (rule.kind == CodeKind::kInt4) {
    return {{kCodes, packed, {DType::kInt32, {rows, columns / 8}}},
            {kScales, scales, {weight.dtype(), blocks}},
            {kShape, name + "_shape", {DType::kInt64, {2}}}};
  }
  const WeightPart codes{kCodes, packed, {DType::kUint8, {rows, columns / 2}}};
  if (rule.kind == CodeKind::kMxFloat4) return {codes, {kScales, scales, {DType::kUint8, blocks}}};
  return {codes,
          {kScales, scales, {DType::kFloat8E4m3fn, blocks}},
          {kGlobalScale, name + "_global_scale", {DType::kFloat32, {1}}}};
}

Value fp8_method_config(std::int64_t block, const Value::List& kept) {
  return Value::Map{{"quant_method", "fp8"},
                    {"fmt", "e4m3"},
                    {"activation_scheme", "dynamic"},
                    {"weight_block_size", Value::List{block, block}},
                    {"modules_to_not_convert", kept}};
}

Value compressed_tensors_config(const WeightScheme& scheme, const Value::List& kept, bool divides_inputs) {
  return Value::Map{{"quant_method", "compressed-tensors"},
                    {"quantization_status", "compressed"},
                    {"format", std::string(scheme.format)},
                    {"config_groups", Value::Map{{std::string(scheme.name),
                                                  config_group_of(scheme, "Linear", divides_inputs)}}},
                    {"ignore", kept},
                    {"kv_cache_scheme", {}},
                    {"global_compression_ratio", {}},
                    {"transform_config", Value::Map()}};
}

Value with_experts_guard(const Value& quantization) {
  const Value guard = config_group_of(weight_scheme_named("W4A16"),
                                      "re:^transformers_ignores_the_global_scales_of_experts$", true);
  return quantization.merged(Value::Map{{"config_groups", Value::Map{{kExpertsGuard, guard}}}});
}

}  // namespace tensorferry
