#include "format/hf/quantized.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "core/error.h"
#include "core/knowledge.h"
#include "core/text.h"
#include "view/views.h"

namespace tensorferry {
namespace {

constexpr std::string_view kBlocks = "_blocks";
const std::string kNoName;

// Returns the rows and columns that one FP8 scale covers, or null if the config does not say.
Value block_size(const Value& quantization) {
  const Value method = quantization["quant_method"];
  const Value format = quantization["format"];
  const Value algorithm = quantization["quant_algo"];
  const bool is_rotated = quantization["transform_config"].is_true();
  if (method == "compressed-tensors" && !is_rotated &&
      is_among(format.plain(), {"float-quantized", "naive-quantized", "dense"})) {
    const Value groups = quantization["config_groups"];
    return groups.map().empty() ? Value() : groups.map().begin()->second["weights"]["block_structure"];
  }
  if (!quantization.is_true() || is_among(method.plain(), {"fp8", "fbgemm_fp8", "mxfp4"}))
    return quantization["weight_block_size"];
  // ModelOpt names an algorithm, which is null if only the KV cache is quantized.
  const bool is_modelopt =
      method == "modelopt" || (method.is_null() && quantization.map().contains("quant_algo"));
  if (is_modelopt &&
      (algorithm.is_null() || is_among(algorithm.plain(), {"FP8", "FP8_PER_CHANNEL_PER_TOKEN"})))
    return {};
  const std::string how = is_modelopt        ? "as " + algorithm.plain()
                          : method.is_null() ? "as its config says in " + quantization.json().substr(0, 100)
                          : is_rotated       ? "with a transform_config"
                                             : "by the quant_method " + method.plain();
  throw advise(
      invalid("its weights are quantized {}, and only FP8 and MXFP4 can be dequantized", printable(how)), "",
      "use the unquantized model");
}

Tensor from_fp8(const Tensor& weight, const Tensor& scales, const Value& block, DType dtype) {
  if (weight.rank() < 2) throw invalid("a packed weight needs two axes");
  const std::int64_t rows = weight.shape()[weight.rank() - 2];
  const std::int64_t columns = weight.shape().back();
  if (!block.is_null()) {
    const auto side = [&](std::size_t i) {
      const std::int64_t size = block.list().size() == 2 ? block.list()[i].integer().value_or(0) : 0;
      if (size < 1) throw invalid("the config's block size is {}", printable(block.json().substr(0, 100)));
      return size;
    };
    return dequantize_fp8(weight, scales, side(0), side(1), dtype);
  }
  // With no blocks, there is one scale for each matrix or for each row.
  Shape grid = weight.shape();
  grid.back() = 1;
  const bool by_row =
      volume(scales.shape()) == volume(grid) && (scales.rank() < 2 || scales.shape().back() == 1);
  if (!by_row) grid[grid.size() - 2] = 1;
  if (volume(scales.shape()) != volume(grid)) {
    throw invalid("its scales are {}, and no quantization_config.weight_block_size says what each covers",
                  format_shape(scales.shape()));
  }
  return dequantize_fp8(weight, reshape(scales, grid), by_row ? 1 : rows, columns, dtype);
}

// The quantized form has its input axis last, and the dequantized one has it before the output axis.
Tensor from_mxfp4(const Tensor& blocks, const Tensor& scales) {
  const Tensor wide = dequantize_mxfp4(blocks, scales);
  if (wide.rank() < 2) throw invalid("a packed weight needs two axes");
  std::vector<int> order(wide.rank());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[order.size() - 2], order.back());
  return transpose(wide, order);
}

}  // namespace

Findings dequantize_tree(Tree& tree, const Value& quantization, std::optional<DType> wanted) {
  const Value block = block_size(quantization);
  const DType dtype =
      wanted.value_or(DType::kBfloat16) == DType::kBfloat16 ? DType::kBfloat16 : DType::kFloat32;
  std::unordered_map<std::string_view, Leaf*> scales;
  for (Leaf& leaf : tree) {
    if (leaf.tensor && is_quantization_scale(leaf.path)) scales.emplace(leaf.path.back().text, &leaf);
  }

  Findings result;
  Tree kept;
  std::vector<bool> used(tree.size());
  const auto take_scales = [&](const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      const auto found = scales.find(name);
      if (found == scales.end()) continue;
      used[found->second - tree.data()] = true;
      return found->second->tensor;
    }
    throw advise({Error::Kind::kMismatch, "its scales are missing: there is no " + listed(names)},
                 "a shard is missing, or a tool dropped the scales");
  };
  std::map<std::string_view, std::int64_t> counts;
  for (Leaf& leaf : tree) {
    if (!leaf.tensor || leaf.path.size() != 1 || is_quantization_scale(leaf.path)) continue;
    std::string& name = leaf.path[0].text;
    try {
      if (leaf.tensor.dtype() == DType::kFloat8E4m3fn) {
        leaf.tensor =
            from_fp8(leaf.tensor, take_scales({name + "_scale_inv", name + "_scale"}), block, dtype);
        ++counts["FP8"];
      } else if (leaf.tensor.dtype() == DType::kUint8 && name.ends_with(kBlocks)) {
        const std::string stem = name.substr(0, name.size() - kBlocks.size());
        leaf.tensor = from_mxfp4(leaf.tensor, take_scales({stem + "_scales"}));
        name = stem;
        ++counts["MXFP4"];
      }
    } catch (const Error& error) {
      throw about(fmt::format("{} is packed as {}", printable(name),
                              format_type(leaf.tensor.dtype(), leaf.tensor.shape())),
                  error);
    }
  }

  for (std::size_t i = 0; i < tree.size(); ++i) {
    if (used[i]) continue;
    const std::string& name = tree[i].path.empty() ? kNoName : tree[i].path.back().text;
    const bool is_weight =
        tree[i].tensor && is_wide_float(tree[i].tensor.dtype()) && name.ends_with(".weight");
    if (!is_weight && is_known("packed_weights", name)) {
      throw advise(invalid("it is quantized in a way that cannot be undone here: it has {}, and no FP8 "
                           "weight of that name",
                           printable(name)),
                   "", "use the unquantized model");
    }
    if (!is_weight && (!counts.empty() || quantization.is_true()) && is_known("serving_scales", name)) {
      result.left_out.push_back({join(tree[i].path), "a scale for quantized activations or the KV cache"});
    } else {
      kept.push_back(std::move(tree[i]));
    }
  }
  tree = std::move(kept);
  for (const auto& [format, count] : counts) {
    result.notes.push_back(fmt::format("{} dequantized from {} to {}", counted(count, "weight"), format,
                                       name_of(format == "FP8" ? dtype : DType::kBfloat16)));
  }
  return result;
}

std::optional<DType> precision_of(const Tree& tree) {
  std::optional<DType> precision;
  for (const Leaf& leaf : tree) {
    if (!leaf.tensor || leaf.tensor.rank() < 2 || is_quantization_scale(leaf.path)) continue;
    const DType dtype = leaf.tensor.dtype();
    if (dtype == DType::kBfloat16 || dtype == DType::kFloat8E4m3fn) return DType::kBfloat16;
    if (is_wide_float(dtype)) precision = DType::kFloat32;
  }
  return precision;
}

bool has_packed_weights(const Tree& tree) {
  return std::ranges::any_of(tree, [](const Leaf& leaf) {
    return leaf.tensor && (is_quantization_scale(leaf.path) || is_known("packed_weights", join(leaf.path)));
  });
}

bool is_quantization_scale(const Path& path) {
  if (path.empty()) return false;
  const std::string& name = path.back().text;
  if (name.ends_with("_scale") && is_known("serving_scales", name)) return true;
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{"_scale_inv", "weight_scale", "proj_scale", "input_scale",
                                              "_scales", ".scales", "weight_scale_2", "absmax", "quant_map"},
      [&](std::string_view ending) { return name.ends_with(ending); });
}

}  // namespace tensorferry
