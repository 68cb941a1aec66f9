#include "format/hf/quantization_config.h"

#include "core/error.h"
#include "core/text.h"

namespace tensorferry {
namespace {

Error unreadable_form(const std::string& how) {
  return advise(
      invalid("its weights are quantized {}, and only FP8, symmetric int4 of compressed-tensors, NVFP4 "
              "and MXFP4 can be dequantized",
              printable(how.substr(0, 200))),
      "", "use the unquantized model");
}

Shape stated_block(const Value& block) {
  const auto side = [&](std::size_t i) {
    const std::int64_t size = block.list().size() == 2 ? block.list()[i].integer().value_or(0) : 0;
    if (size < 1 || size > kMaxTensorBytes)
      throw invalid("the config's block size is {}", printable(block.json().substr(0, 100)));
    return size;
  };
  return {side(0), side(1)};
}

// `weights` is that entry of one of compressed-tensors' groups.
Shape block_of_strategy(const Value& weights) {
  const std::int64_t group = weights["group_size"].integer().value_or(0);
  if (!weights["block_structure"].is_null()) return stated_block(weights["block_structure"]);
  if (group > 0) return stated_block(Value::List{std::int64_t{1}, group});
  return {weights["strategy"] == "channel" || group == -1 ? 1 : 0, 0};
}

void add_config_group(const Value& group, const Value& model_format, StatedForms& forms) {
  const Value weights = group["weights"];
  if (weights.is_null()) return;
  const std::string format = (group["format"].is_null() ? model_format : group["format"]).plain();
  if (format == "dense" && weights["type"] != "float") return;
  const std::string type = (weights["type"].is_null() ? Value("int") : weights["type"]).plain() +
                           std::to_string(weights["num_bits"].integer().value_or(8));
  if (weights["symmetric"] == false) throw unreadable_form("with zero points (symmetric is false)");
  if (weights["actorder"] == true || is_among(weights["actorder"].plain(), {"group", "dynamic"}))
    throw unreadable_form("with activation ordering (actorder is " + weights["actorder"].plain() + ")");
  if (type == "int4" && is_among(format, {"pack-quantized", "mixed-precision"})) {
    forms.int4_blocks.push_back(block_of_strategy(weights));
  } else if (type == "float4" &&
             is_among(format, {"nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision", "dense"})) {
    forms.has_packed_float4 = true;
  } else if (format == "float-quantized" || (type == "float8" && !format.ends_with("pack-quantized"))) {
    forms.float8_blocks.push_back(block_of_strategy(weights));
  } else {
    throw unreadable_form(fmt::format("to {} in the format {}", type, format));
  }
}

StatedForms forms_of_compressed_tensors(const Value& quantization) {
  const Value format = quantization["format"];
  const Value sparsity = quantization["sparsity_config"]["format"];
  if (quantization["transform_config"].is_true()) throw unreadable_form("with a transform_config");
  if (!sparsity.is_null() && sparsity != "dense")
    throw unreadable_form("with a sparsity_config of the format " + sparsity.plain());
  if (format.plain().starts_with("marlin") || format.plain().starts_with("sparse"))
    throw unreadable_form("in the format " + format.plain());
  StatedForms forms;
  const Value groups = quantization["config_groups"];
  for (const auto& [name, group] : groups.map()) add_config_group(group, format, forms);
  return forms;
}

}  // namespace

StatedForms stated_forms(const Value& quantization) {
  const Value method = quantization["quant_method"];
  const Value algorithm = quantization["quant_algo"];
  if (method == "compressed-tensors") return forms_of_compressed_tensors(quantization);
  if (!quantization.is_true() || is_among(method.plain(), {"fp8", "fbgemm_fp8", "mxfp4"})) {
    const Value block = quantization["weight_block_size"];
    StatedForms forms{.has_one_block = !block.is_null(), .has_float4_experts = method == "fp8"};
    if (forms.has_one_block) forms.float8_blocks.push_back(stated_block(block));
    return forms;
  }
  // ModelOpt names an algorithm, which is null if only the KV cache is quantized.
  const bool is_modelopt = is_among(method.plain(), {"modelopt", "modelopt_fp4"}) ||
                           (method.is_null() && quantization.map().contains("quant_algo"));
  if (!is_modelopt) {
    throw unreadable_form(method.is_null() ? "as its config says in " + quantization.json().substr(0, 100)
                                           : "by the quant_method " + method.plain());
  }
  if (algorithm.is_null() || is_among(algorithm.plain(), {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8"}))
    return {};
  if (!is_among(algorithm.plain(), {"NVFP4", "W4A16_NVFP4"}))
    throw unreadable_form("as " + algorithm.plain());
  return {.has_modelopt_float4 = true};
}

}  // namespace tensorferry
