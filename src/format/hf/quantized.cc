#include "format/hf/quantized.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>
#include <unordered_set>

#include "core/error.h"
#include "core/knowledge.h"
#include "core/text.h"
#include "format/hf/quantization_config.h"
#include "kernel/values.h"
#include "view/dequantize.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry {
namespace {

constexpr std::string_view kBlocks = "_blocks";
constexpr std::string_view kPacked = "_packed";
constexpr std::string_view kWeight = ".weight";
constexpr std::int64_t kNvGroup = 16;
constexpr std::int64_t kMxGroup = 32;
const std::string kNoName;

// Returns the block of a stack of matrices of `shape`, in which each matrix has `block`. A 0 stands for all.
Shape block_in(const Shape& shape, const Shape& block) {
  if (shape.size() < 2) throw invalid("a packed weight needs two axes");
  Shape full(shape.size(), 1);
  for (const int back : {2, 1}) {
    const std::int64_t all = std::max<std::int64_t>(shape.end()[-back], 1);
    full.end()[-back] = block.end()[-back] > 0 ? std::min(block.end()[-back], all) : all;
  }
  return full;
}

// Returns the one of `blocks` for which a weight of `shape` has such scales, or nullopt if there is none.
std::optional<Shape> block_that_fits(const Shape& shape, const Tensor& scales,
                                     std::span<const Shape> blocks) {
  std::optional<Shape> found;
  for (const Shape& stated : blocks) {
    const Shape block = block_in(shape, stated);
    if (Grid{shape, block}.counts() != scales.shape()) continue;
    if (found && found != block) {
      throw invalid("its scales fit blocks of both {} and {}, which the config has", format_shape(*found),
                    format_shape(block));
    }
    found = block;
  }
  return found;
}

Tensor from_fp8(const Tensor& weight, const Tensor& scales, const StatedForms& forms, DType dtype) {
  const Shape& shape = weight.shape();
  std::optional<Shape> block = block_that_fits(shape, scales, forms.float8_blocks);
  // MXFP8 may stand among the weights of a model whose config names other blocks.
  if (!block && (scales.dtype() == DType::kFloat8E8m0fnu || scales.dtype() == DType::kUint8))
    block = block_that_fits(shape, scales, {{Shape{1, kMxGroup}}});
  if (block) return dequantize({BlockCodes::Kind::kFloat8, weight, scales, *block}, dtype);
  if (forms.has_one_block)
    return dequantize_fp8(weight, scales, forms.float8_blocks[0][0], forms.float8_blocks[0][1], dtype);
  // With no blocks, there is one scale for each matrix or for each row.
  Shape grid = Grid{shape, block_in(shape, {1, 0})}.counts();
  const bool by_row =
      volume(scales.shape()) == volume(grid) && (scales.rank() < 2 || scales.shape().back() == 1);
  if (!by_row) grid[grid.size() - 2] = 1;
  if (volume(scales.shape()) != volume(grid)) {
    throw invalid("its scales are {}, and no quantization_config.weight_block_size says what each covers",
                  format_shape(scales.shape()));
  }
  return dequantize(
      {BlockCodes::Kind::kFloat8, weight, reshape(scales, grid), block_in(shape, {by_row ? 1 : 0, 0})},
      dtype);
}

// Returns the columns that `weight_shape` gives a weight, whose codes fill `padded`.
std::int64_t stated_columns(const Tensor& stated, Shape padded) {
  const bool has_integers = stated.dtype() == DType::kInt64 || stated.dtype() == DType::kInt32;
  if (!has_integers || stated.shape() != Shape{std::ssize(padded)})
    throw invalid("its weight_shape is {}", format_type(stated.dtype(), stated.shape()));
  const std::vector<std::byte> bytes = read_tensor(stated);
  Shape shape;
  for (std::int64_t axis = 0; axis < std::ssize(padded); ++axis)
    shape.push_back(
        std::clamp<double>(value_at(bytes.data(), stated.dtype(), axis).first, 0, kMaxTensorBytes));
  const std::int64_t columns = shape.back();
  if (round_up(columns, 8) == padded.back()) padded.back() = columns;
  if (shape != padded) throw invalid("its weight_shape says {}", format_shape(shape));
  return columns;
}

Tensor from_int4(const Tensor& words, Tensor scales, const Tensor& stated_shape, const StatedForms& forms,
                 DType dtype) {
  if (words.rank() < 2) throw invalid("a packed weight needs two axes");
  Shape padded = words.shape();
  padded.back() *= 8;
  Shape shape = padded;
  std::optional<Shape> block = block_that_fits(shape, scales, forms.int4_blocks);
  // Groups divide the rows, so such rows end where a word does. That spares a large model many small reads.
  const bool fills_words = block && scales.shape().back() > 1 && block->end()[-2] == 1 &&
                           block->back() % 8 == 0 && shape.back() % block->back() == 0;
  if (!fills_words) {
    shape.back() = stated_columns(stated_shape, padded);
    if (volume(scales.shape()) == 1 && shape.size() == 2) scales = reshape(scales, {1, 1});
    block = block_that_fits(shape, scales, forms.int4_blocks);
  }
  if (!block || !is_wide_float(scales.dtype())) {
    throw invalid("its scales are {}, and the config has no groups of int4 that give those",
                  format_type(scales.dtype(), scales.shape()));
  }
  const int last = words.rank() - 1;
  Shape lacking = scales.shape();
  lacking.back() = ceil_div(padded.back(), block->back()) - lacking.back();
  if (lacking.back() > 0) scales = concat({{scales, zeros(scales.dtype(), lacking)}}, last);
  return slice(dequantize({BlockCodes::Kind::kInt4, words, scales, *block}, dtype), last, 0, shape.back());
}

Tensor from_float4(BlockCodes parts, DType dtype) {
  const DType wanted = parts.global ? DType::kFloat8E4m3fn : DType::kUint8;
  const DType found = parts.scales.dtype();
  if (found != wanted && (parts.global || found != DType::kFloat8E8m0fnu))
    throw invalid("its scales are {}, and those of {} are {}", name_of(found),
                  parts.global ? "NVFP4" : "MXFP4", name_of(wanted));
  parts.block = block_in(parts.codes.shape(), {1, 1});
  parts.block.back() = parts.global ? kNvGroup : kMxGroup;
  return dequantize(std::move(parts), dtype);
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

void require_distinct_names(const Tree& tree) {
  std::unordered_set<std::string_view> names;
  for (const Leaf& leaf : tree) {
    if (leaf.path.size() == 1 && !names.insert(leaf.path[0].text).second)
      throw invalid("it holds {} both packed and as it is", printable(leaf.path));
  }
}

// Dequantizes the weights of one tree, and notes which of its leaves that uses up.
class TreeDequantizer {
 public:
  TreeDequantizer(const Tree& tree, const Value& quantization, DType dtype)
      : tree_(tree), forms_(stated_forms(quantization)), dtype_(dtype), used_(tree.size()) {
    for (std::size_t i = 0; i < tree.size(); ++i) {
      if (!tree[i].tensor || tree[i].path.empty()) continue;
      const std::string& name = tree[i].path.back().text;
      if (is_quantization_scale(tree[i].path) || name.ends_with(".scale") || name.ends_with(".weight_shape"))
        companions_.emplace(name, i);
    }
  }

  [[nodiscard]] bool is_used(std::size_t leaf) const { return used_[leaf]; }
  // Returns the format that the weight had, or an empty text if it stays as it is.
  std::string_view undo(std::string& name, Tensor& weight) {
    using enum DType;
    using Codes = BlockCodes::Kind;
    const DType dtype = weight.dtype();
    const std::string own_scale = name.ends_with(kWeight) ? without(name, kWeight) + ".scale" : "";
    if (dtype == kFloat8E4m3fn) {
      if (forms_.has_modelopt_float4) throw invalid("its config says that the model is quantized as NVFP4");
      const bool has_own = companions_.contains(own_scale) && !companions_.contains(name + "_scale_inv") &&
                           !companions_.contains(name + "_scale");
      weight = from_fp8(weight, has_own ? take({own_scale}) : take({name + "_scale_inv", name + "_scale"}),
                        forms_, dtype_);
      return "FP8";
    }
    if (dtype == kUint8 && name.ends_with(kBlocks)) {
      weight = from_mxfp4(weight, take({without(name, kBlocks) + "_scales"}));
      name = without(name, kBlocks);
      return "MXFP4";
    }
    if (name.ends_with(".weight_packed")) return undo_packed(name, weight);
    if (own_scale.empty()) return {};
    if (dtype == kUint8 && forms_.has_modelopt_float4) {
      weight = from_float4(
          {Codes::kFloat4WithOneZero, weight, take({name + "_scale"}), {}, take({name + "_scale_2"})},
          dtype_);
      return "NVFP4";
    }
    if (dtype != kInt8 || !forms_.has_float4_experts) return {};
    weight = from_float4({Codes::kFloat4, weight, take({own_scale, name + "_scale_inv"})}, kBfloat16);
    return "MXFP4";
  }

 private:
  static std::string without(const std::string& name, std::string_view ending) {
    return name.substr(0, name.size() - ending.size());
  }

  std::string_view undo_packed(std::string& name, Tensor& weight) {
    const std::string plain = without(name, kPacked);
    std::string_view format;
    if (weight.dtype() == DType::kInt32 && !forms_.int4_blocks.empty()) {
      const Tensor scales = take({plain + "_scale"});
      weight = from_int4(weight, scales, take({plain + "_shape"}), forms_, dtype_);
      format = "int4";
    } else if (weight.dtype() == DType::kUint8 && forms_.has_packed_float4) {
      BlockCodes parts{BlockCodes::Kind::kFloat4, weight, take({plain + "_scale"}), {}, {}, true};
      if (parts.scales.dtype() == DType::kFloat8E4m3fn) parts.global = take({plain + "_global_scale"});
      format = parts.global ? "NVFP4" : "MXFP4";
      weight = from_float4(parts, parts.global ? dtype_ : DType::kBfloat16);
    }
    if (!format.empty()) name = plain;
    return format;
  }

  // Returns the first tensor of these names that the tree has.
  Tensor take(const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      const auto found = companions_.find(name);
      if (found == companions_.end()) continue;
      used_[found->second] = true;
      return tree_[found->second].tensor;
    }
    throw advise({Error::Kind::kMismatch, "its scales are missing: there is no " + listed(names)},
                 "a shard is missing, or a tool dropped the scales");
  }

  const Tree& tree_;
  StatedForms forms_;
  DType dtype_;
  std::unordered_map<std::string_view, std::size_t> companions_;  // the leaves that may belong to a weight
  std::vector<bool> used_;
};

}  // namespace

Findings dequantize_tree(Tree& tree, const Value& quantization, std::optional<DType> wanted) {
  const DType dtype =
      wanted.value_or(DType::kBfloat16) == DType::kBfloat16 ? DType::kBfloat16 : DType::kFloat32;
  TreeDequantizer dequantizer(tree, quantization, dtype);
  Findings result;
  Tree kept;
  std::map<std::string_view, std::int64_t> counts;
  for (Leaf& leaf : tree) {
    if (!leaf.tensor || is_wide_float(leaf.tensor.dtype()) || leaf.path.size() != 1 ||
        is_quantization_scale(leaf.path) || leaf.path[0].text.ends_with(".scale"))
      continue;
    std::string& name = leaf.path[0].text;
    try {
      if (const std::string_view format = dequantizer.undo(name, leaf.tensor); !format.empty())
        ++counts[format];
    } catch (const Error& error) {
      throw about(fmt::format("{} is packed as {}", printable(name),
                              format_type(leaf.tensor.dtype(), leaf.tensor.shape())),
                  error);
    }
  }
  if (!counts.empty()) require_distinct_names(tree);

  for (std::size_t i = 0; i < tree.size(); ++i) {
    if (dequantizer.is_used(i)) continue;
    const std::string& name = tree[i].path.empty() ? kNoName : tree[i].path.back().text;
    const bool is_weight =
        tree[i].tensor && is_wide_float(tree[i].tensor.dtype()) && name.ends_with(".weight");
    if (!is_weight && is_known("packed_weights", name)) {
      throw advise(invalid("it is quantized in a way that cannot be undone here: it has {}, which belongs "
                           "to no weight in a form that its config states",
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
                                       name_of(format == "MXFP4" ? DType::kBfloat16 : dtype)));
  }
  return result;
}

std::optional<DType> precision_of(const Tree& tree) {
  std::optional<DType> precision;
  for (const Leaf& leaf : tree) {
    if (!leaf.tensor || leaf.tensor.rank() < 2 || is_quantization_scale(leaf.path)) continue;
    const DType dtype = leaf.tensor.dtype();
    const bool is_packed = dtype == DType::kFloat8E4m3fn || join(leaf.path).ends_with(".weight_packed");
    if (dtype == DType::kBfloat16 || is_packed) return DType::kBfloat16;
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
                                              "_scales", ".scales", "weight_scale_2", "weight_global_scale",
                                              "absmax", "quant_map"},
      [&](std::string_view ending) { return name.ends_with(ending); });
}

}  // namespace tensorferry
