#include "weights/fp8_kernels.h"

#include <algorithm>
#include <set>

#include "core/text.h"
#include "format/hf/kept_modules.h"
#include "view/dequantize.h"
#include "view/views.h"
#include "weights/scheme_plan.h"

namespace tensorferry {
namespace {

// MaxText's scales are float32. An import that keeps all of them as they are records their own dtype among
// the odd ones, under this name.
constexpr const char* kAllScales = "weight_scale_inv";

Path scale_path_of(Path kernel) {
  kernel.back().text += "_scale";
  return kernel;
}

bool is_fp8_kernel(const Leaf& leaf) { return leaf.tensor && leaf.tensor.dtype() == DType::kFloat8E4m3fn; }

// Leaving such scales out as surplus would take the codes for the weights.
void require_no_kernel_scales(const Tree& weights) {
  for (const Leaf& leaf : weights) {
    if (!leaf.tensor || leaf.tensor.rank() < 2 || leaf.path.back().text != "kernel_scale") continue;
    throw advise(invalid("it has {}, and no kernel in float8_e4m3fn", printable(leaf.path)),
                 "MaxText's converter has saved an FP8 model without --save_dtype float8_e4m3fn.",
                 "convert the Hugging Face model again");
  }
}

// MaxText divides each axis of a kernel evenly among its scales.
Tensor dequantized_kernel(const Tensor& kernel, Tensor scales, DType dtype) {
  if (scales.rank() == 0) scales = reshape(scales, Shape(kernel.rank(), 1));
  Shape block = kernel.shape();
  for (int axis = 0; axis < kernel.rank(); ++axis) {
    const std::int64_t count = scales.rank() == kernel.rank() ? scales.shape()[axis] : 0;
    if (count == 0 || block[axis] % count != 0 || !is_wide_float(scales.dtype())) {
      throw invalid("its scales are {}, which are not those of equal blocks of {}",
                    format_type(scales.dtype(), scales.shape()), format_shape(kernel.shape()));
    }
    block[axis] /= count;
  }
  return dequantize({BlockCodes::Kind::kFloat8, kernel, scales, block}, dtype);
}

// Sorts the names in `axis` by whether they are the fastest of their term.
void sort_axis_names(const Axis& axis, bool is_fastest, std::set<std::string>& fastest,
                     std::set<std::string>& others) {
  if (axis.terms.empty()) (is_fastest ? fastest : others).insert(axis.name);
  for (const Pattern& term : axis.terms) {
    for (const Axis& factor : term)
      sort_axis_names(factor, is_fastest && &factor == &term.back(), fastest, others);
  }
}

// Returns the mapping that moves the scales of square blocks as `mapping` moves its weights. Returns nullopt
// if that cuts a block, or gives other scales than MaxText expects.
std::optional<Mapping> mapping_of_scales(const Mapping& mapping, std::int64_t block) {
  const Axes& axes = mapping.rule->axes;
  std::set<std::string> blocked;
  std::set<std::string> ignored;
  std::set<std::string> slower;
  for (const Pattern& pattern : axes.hf) {
    for (const Axis& axis : std::span(pattern).last(2)) sort_axis_names(axis, true, blocked, slower);
  }
  for (const Axis& axis : axes.maxtext[0]) sort_axis_names(axis, true, ignored, slower);
  if (mapping.folds() || mapping.padded > 0 || mapping.maxtext.size() > 1) return std::nullopt;
  Mapping scales = mapping;
  for (const std::string& name : blocked) {
    const auto size = scales.sizes.find(name);
    if (size == scales.sizes.end() || size->second % block != 0 || slower.contains(name)) return std::nullopt;
    size->second /= block;
  }
  Shape expected = mapping.maxtext_shape(0);
  for (std::int64_t& size : std::span(expected.data(), expected.size()).subspan(mapping.stacked > 0 ? 1 : 0))
    size = size < block ? size : size / block;
  return scales.maxtext_shape(0) == expected ? std::optional(scales) : std::nullopt;
}

// `tensor_of` gives the tensor for a Hugging Face name.
Tensor as_kernel(const Mapping& mapping, const std::function<Tensor(const std::string&)>& tensor_of) {
  std::vector<Tensor> parts;
  for (std::size_t part = 0; part < mapping.hf.size(); ++part) {
    std::vector<Tensor> members;
    for (std::int64_t i = 0; i < mapping.members(); ++i)
      members.push_back(tensor_of(mapping.hf_name(part, i)));
    parts.push_back(mapping.stacked > 0 ? stack(members, 0) : members[0]);
  }
  return rearrange(parts, mapping.rule->axes.hf, mapping.rule->axes.maxtext, mapping.sizes)[0];
}

void add_as_matrices(const Mapping& mapping, const Tensor& kernel, const char* ending, Tree& out) {
  const auto parts = rearrange({{kernel}}, mapping.rule->axes.maxtext, mapping.rule->axes.hf, mapping.sizes);
  for (std::size_t part = 0; part < parts.size(); ++part) {
    for (std::int64_t i = 0; i < mapping.members(); ++i)
      out.push_back({{{mapping.hf_name(part, i) + ending}},
                     mapping.stacked > 0 ? take(parts[part], 0, i) : parts[part]});
  }
}

// Returns the codes and the scales under the dequantized `weights`, in the flat form.
Tensors flat_codes_of(const ModelWeights& weights) {
  Tree stored;
  for (const Leaf& leaf : weights.stored) {
    const BlockCodes* parts = leaf.tensor ? codes_of(leaf.tensor) : nullptr;
    stored.push_back(parts != nullptr ? Leaf{leaf.path, parts->codes} : leaf);
    if (parts != nullptr) stored.push_back({scale_path_of(leaf.path), parts->scales});
  }
  Tensors flat;
  if (stored.size() == weights.stored.size()) return flat;
  for (const Leaf& leaf : probe([&] { return flatten_layers(stored, weights.model.plan()).tree; }))
    flat.emplace(join(leaf.path), leaf.tensor);
  return flat;
}

bool has_codes_below(const Leaf& leaf) { return leaf.tensor && codes_of(leaf.tensor) != nullptr; }

void forget_dequantizing(Converted& out) {
  std::erase_if(out.notes, [](const std::string& note) {
    return fits(note, "* dequantized from FP8 *") || fits(note, "*no quantization_config now");
  });
}

// The config that came with the weights is given back if it is still true.
void state_fp8_blocks(const ModelWeights& weights, std::int64_t block, Converted& out) {
  const Value before = parse_config(weights.config_text, kConfigFile);
  const Value now = parse_config(out.config.value_or(weights.config_text), kConfigFile);
  if (weights.record.odd_dtypes.contains(kAllScales) && quantization_of(before)["quant_method"] == "fp8" &&
      without_quantization(before) == now && std::ranges::none_of(out.tree, has_codes_below)) {
    out.config = weights.config_text;
    return;
  }
  std::set<std::string> quantized;
  for (const Leaf& leaf : out.tree) {
    if (is_fp8_kernel(leaf)) quantized.insert(join(leaf.path));
  }
  const KeptModules modules =
      modules_of(out.tree, [&](const std::string& name) { return quantized.contains(name); });
  out.config = config_text(now.merged(
      Value::Map{{"quantization_config", fp8_method_config(block, modules_to_not_convert(modules))}}));
}

Error needs_block_fp8(const std::string& problem) {
  return advise(
      invalid("MaxText's FP8 models take their kernels and scales as they are, and {}", problem), {},
      "convert a model in block FP8, such as --scheme FP8_BLOCK writes; or use the name without -fp8");
}

}  // namespace

Findings dequantize_kernels(Tree& weights, std::optional<DType> wanted) {
  if (std::ranges::none_of(weights, is_fp8_kernel)) {
    require_no_kernel_scales(weights);
    return {};
  }
  const DType dtype =
      wanted.value_or(DType::kBfloat16) == DType::kBfloat16 ? DType::kBfloat16 : DType::kFloat32;
  std::map<Path, Tensor> by_path;
  for (const Leaf& leaf : weights) by_path.emplace(leaf.path, leaf.tensor);
  std::set<Path> used;
  for (Leaf& leaf : weights) {
    if (!is_fp8_kernel(leaf) || leaf.path.empty() || leaf.path.back().text == "qvalue") continue;
    const auto scales = by_path.find(scale_path_of(leaf.path));
    if (scales == by_path.end() || !scales->second)
      throw mismatch("{} is float8_e4m3fn, and there is no {}", printable(leaf.path),
                     printable(scale_path_of(leaf.path)));
    leaf.tensor =
        naming(printable(leaf.path), [&] { return dequantized_kernel(leaf.tensor, scales->second, dtype); });
    used.insert(scales->first);
  }
  std::erase_if(weights, [&](const Leaf& leaf) { return used.contains(leaf.path); });
  return {.notes = {fmt::format("{} dequantized from FP8 to {}", counted(std::ssize(used), "kernel"),
                                name_of(dtype))}};
}

void import_fp8_kernels(const ModelWeights& weights, Tree& flat, Converted& out) {
  const BoundRecipe& model = weights.model;
  if (!model.variable("fp8_kernels").is_true()) return;
  if (model.is_multimodal()) throw needs_block_fp8("the vision tower has none: leave out --multimodal");
  std::int64_t block = 0;
  std::set<DType> scale_dtypes;
  std::set<std::string> kept;
  const auto parts_of = [&](const std::string& name) -> const BlockCodes& {
    const auto found = model.tensors().find(name);
    const BlockCodes* parts = found != model.tensors().end() ? codes_of(found->second) : nullptr;
    const bool is_fp8 =
        parts != nullptr && parts->kind == BlockCodes::Kind::kFloat8 && is_wide_float(parts->scales.dtype());
    if (is_fp8 && block == 0) block = std::ranges::max(parts->block);
    if (!is_fp8 || parts->block != Shape{block, block})
      throw needs_block_fp8(fmt::format("it has no {} in square blocks of FP8", printable(name)));
    scale_dtypes.insert(parts->scales.dtype());
    kept.insert(name);
    return *parts;
  };
  std::map<Path, std::size_t> places;
  for (std::size_t i = 0; i < flat.size(); ++i) places.emplace(flat[i].path, i);
  for (const Mapping& mapping : with_separate_experts(model).mappings()) {
    const auto place = places.find(parse_path(mapping.maxtext[0]));
    if (place == places.end() || !may_be_quantized(model, mapping, 0)) continue;
    flat[place->second].tensor =
        as_kernel(mapping, [&](const std::string& name) { return parts_of(name).codes; });
    const std::optional<Mapping> scales = mapping_of_scales(mapping, block);
    if (!scales) {
      throw needs_block_fp8(fmt::format("its blocks of {0} x {0} are not those of MaxText's {1} {2}", block,
                                        printable(mapping.maxtext[0]),
                                        format_shape(mapping.maxtext_shape(0))));
    }
    flat.push_back({scale_path_of(place->first), as_kernel(*scales, [&](const std::string& name) {
                      return cast(parts_of(name).scales, DType::kFloat32);
                    })});
  }
  const auto is_dequantized = [&](const Leaf& leaf) {
    return !kept.contains(join(leaf.path)) && has_codes_below(leaf);
  };
  if (std::ranges::none_of(weights.found.tree, is_dequantized)) {
    if (scale_dtypes.size() == 1)
      out.provenance.merge(ConversionRecord{.odd_dtypes = {{kAllScales, *scale_dtypes.begin()}}}.write());
    forget_dequantizing(out);
  }
  out.notes.emplace_back("the FP8 kernels and their scales are kept as they are");
}

void export_fp8_kernels(const ModelWeights& weights, Converted& out) {
  const Tensors flat = weights.naming == Naming::kMaxText ? flat_codes_of(weights) : Tensors();
  if (flat.empty()) return;
  const auto recorded = weights.record.odd_dtypes.find(kAllScales);
  const DType scale_dtype = recorded != weights.record.odd_dtypes.end() ? recorded->second : DType::kFloat32;
  Tree matrices;
  std::set<std::string> kernels;
  std::int64_t block = 0;
  for (const Mapping& mapping : with_separate_experts(weights.model).mappings()) {
    const auto scales = flat.find(mapping.maxtext[0] + "_scale");
    if (scales == flat.end() || flat.at(mapping.maxtext[0]).dtype() != DType::kFloat8E4m3fn) continue;
    const Tensor& kernel = flat.at(mapping.maxtext[0]);
    if (scales->second.rank() != kernel.rank()) return;
    if (block == 0) block = kernel.shape().back() / scales->second.shape().back();
    const std::optional<Mapping> of_scales = may_be_quantized(weights.model, mapping, 0) && block > 1
                                                 ? mapping_of_scales(mapping, block)
                                                 : std::nullopt;
    // Hugging Face's blocks cannot hold such scales, so the export stays dequantized.
    if (!of_scales || of_scales->maxtext_shape(0) != scales->second.shape()) return;
    add_as_matrices(mapping, kernel, "", matrices);
    add_as_matrices(*of_scales, cast(scales->second, scale_dtype), "_scale_inv", matrices);
    kernels.insert(mapping.maxtext[0]);
  }
  std::set<Path> replaced;
  for (const Mapping& mapping : weights.mappings) {
    const auto has_codes = [&](const std::string& path) { return kernels.contains(path); };
    if (std::ranges::none_of(mapping.maxtext, has_codes)) continue;
    if (!std::ranges::all_of(mapping.maxtext, has_codes)) return;
    for (const Leaf& leaf : expected_hf({&mapping, 1}, DType::kFloat32)) replaced.insert(leaf.path);
  }
  if (replaced.empty()) return;
  std::erase_if(out.tree, [&](const Leaf& leaf) { return replaced.contains(leaf.path); });
  // What the original has given to complete the model keeps its codes too.
  for (Leaf& leaf : out.tree) {
    const BlockCodes* parts = leaf.tensor ? codes_of(leaf.tensor) : nullptr;
    if (parts == nullptr || parts->kind != BlockCodes::Kind::kFloat8 || parts->block != Shape{block, block} ||
        !is_wide_float(parts->scales.dtype()) || !join(leaf.path).ends_with(".weight"))
      continue;
    matrices.push_back({{{join(leaf.path) + "_scale_inv"}}, parts->scales});
    leaf.tensor = Tensor(parts->codes);
  }
  append(out.tree, std::move(matrices));
  state_fp8_blocks(weights, block, out);
  forget_dequantizing(out);
  out.notes.emplace_back("the FP8 kernels and their scales are kept as they are; --dtype dequantizes them");
}

void state_fp8_kernels(const BoundRecipe& model, Converted& out) {
  const auto kernel = std::ranges::find_if(out.tree, is_fp8_kernel);
  if (kernel == out.tree.end()) {
    if (model.variable("fp8_kernels").is_true()) throw needs_block_fp8("it has none");
    return;
  }
  const auto scales = std::ranges::find(out.tree, scale_path_of(kernel->path), &Leaf::path);
  if (scales == out.tree.end()) return;
  const std::int64_t block =
      scales->tensor.rank() == 0 ? 0 : kernel->tensor.shape().back() / scales->tensor.shape().back();
  const Value name = model.variable("fp8_model_name");
  for (std::string& argument : out.maxtext_args) {
    if (argument.starts_with("model_name=") && name.is_true()) argument = "model_name=" + name.plain();
  }
  out.maxtext_args.emplace_back("weight_dtype=float8_e4m3fn");
  if (block > 1) out.maxtext_args.push_back(fmt::format("weight_block_size={}", block));
}

}  // namespace tensorferry
