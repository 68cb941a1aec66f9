#include "format/hf/quantized.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "core/error.h"
#include "core/text.h"
#include "view/views.h"

namespace tensorferry {
namespace {

constexpr std::string_view kBlocks = "_blocks";

// Returns the rows and columns that one FP8 scale covers, or null if the config does not say.
Value block_size(const Value& quantization) {
  const std::string method = quantization["quant_method"].plain();
  if (method == "compressed-tensors" && quantization["format"] == "float-quantized") {
    const Value groups = quantization["config_groups"];
    return groups.map().empty() ? Value() : groups.map().begin()->second["weights"]["block_structure"];
  }
  if (!quantization.is_true() || method == "fp8" || method == "fbgemm_fp8" || method == "mxfp4")
    return quantization["weight_block_size"];
  throw advise(
      invalid("its weights are quantised by the quant_method {}, and only FP8 and MXFP4 can be widened",
              printable(method)),
      "", "use the unquantised model");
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
    if (!counts.empty() && is_quantization_scale(tree[i].path) &&
        tree[i].path.back().text.ends_with(".input_scale")) {
      result.left_out.push_back({join(tree[i].path), "a scale for quantised activations"});
    } else {
      kept.push_back(std::move(tree[i]));
    }
  }
  tree = std::move(kept);
  for (const auto& [format, count] : counts) {
    result.notes.push_back(fmt::format("{} widened from {} to {}, scales applied", counted(count, "weight"),
                                       format, name_of(format == "FP8" ? dtype : DType::kBfloat16)));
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

bool is_quantization_scale(const Path& path) {
  if (path.empty()) return false;
  const std::string& name = path.back().text;
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{"_scale_inv", "weight_scale", "proj_scale", "input_scale",
                                              "_scales", ".scales", "weight_scale_2", "absmax", "quant_map"},
      [&](std::string_view ending) { return name.ends_with(ending); });
}

}  // namespace tensorferry
