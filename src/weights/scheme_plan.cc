#include "weights/scheme_plan.h"

#include <algorithm>

#include "core/text.h"
#include "format/hf/kept_modules.h"
#include "recipe/catalog.h"
#include "store/any/locate.h"
#include "view/views.h"
#include "weights/respell.h"

namespace tensorferry {
namespace {

constexpr std::string_view kWeightEnding = ".weight";

// Returns the recipe of the output, whose family need not be the source's.
std::shared_ptr<const Recipe> recipe_of_export(const Converted& out, const Value& config,
                                               const ModelOptions& options) {
  const std::string own = ConversionRecord::read(out.provenance).user_recipe;
  if (!options.recipe.empty() || !own.empty()) {
    const std::string text = options.recipe.empty() ? own : locate(options.recipe).read(kGiB);
    return std::make_shared<const Recipe>(parse_recipe(text, "the recipe"));
  }
  if (config["model_type"].is_null() && !options.model.empty()) return recipe_of_model(options.model);
  return naming("--scheme needs a recipe to say which weights stay as they are",
                [&] { return recipe_of_type(config["model_type"].plain()); });
}

// Says what transformers makes of a checkpoint that has a tensor for each expert's matrix.
enum class SeparateExperts : std::uint8_t {
  kUnread,   // it does not find them, and makes up random ones
  kJoined,   // it dequantizes them into one tensor
  kModules,  // each is a linear layer, for compressed-tensors alone
};

SeparateExperts separate_experts_of(const BoundRecipe& model) {
  const Value stated = model.variable("separate_experts");
  if (stated == "modules") return SeparateExperts::kModules;
  const bool is_joined = stated.is_null() ? model.variable("expert_form") != "fused" : stated == "joined";
  return is_joined ? SeparateExperts::kJoined : SeparateExperts::kUnread;
}

bool is_stack_of_experts(const Mapping& mapping, std::size_t part) {
  return mapping.hf_shape(part).size() == 3 &&
         (fits(mapping.hf_name(part, 0), "*experts*") || fits(mapping.maxtext[0], "*/experts/*") ||
          mapping.maxtext[0].ends_with("/wo"));
}

bool is_matrix_of_expert(const Mapping& mapping, std::size_t part) {
  return mapping.stacked > 0 && mapping.hf_shape(part).size() == 2 &&
         fits(mapping.hf_name(part, 0), "*.experts.*");
}

// Returns the module in which loaders hold the routed experts that `name` belongs to. It is called `experts`
// even where the files have a module for each stack.
std::string module_of_experts(const std::string& name) {
  const std::size_t key = name.find(".experts.");
  return name.substr(0, key != std::string::npos ? key : name.rfind('.', name.rfind('.') - 1)) + ".experts";
}

bool is_kept_by_recipe(const BoundRecipe& model, const std::string& name) {
  return std::ranges::any_of(model.variable("unquantized").list(),
                             [&](const Value& pattern) { return fits(name, pattern.plain()); });
}

class SchemePlanner {
 public:
  SchemePlanner(Converted& out, const ConvertOptions& options)
      : out_(out),
        allows_inexact_(options.model.allow.inexact),
        config_(parse_config(out.config ? *out.config : read_config(out.files.at(kConfigFile)), kConfigFile)),
        model_(load_weights({.tree = out.tree},
                            {BoundRecipe(recipe_of_export(out, config_, options.model), config_)},
                            {.multimodal = false, .keeps_all = true})
                   ->model),
        experts_(separate_experts_of(model_)),
        plan_{&weight_scheme_named(options.scheme)} {}

  SchemePlan run() && {
    split_experts();
    find_kept_experts();
    choose_weights();
    group_siblings();
    require_fitting_groups();
    state_quantization();
    return std::move(plan_);
  }

 private:
  void split_experts() {
    if (experts_ == SeparateExperts::kUnread && !allows_inexact_) return;
    const BoundRecipe separate = with_separate_experts(model_);
    const Respelled respelled = respell(out_.tree, model_.mappings(), separate.mappings());
    if (respelled.added == 0) return;
    model_ = separate;
    out_.notes.emplace_back("each expert's matrices are tensors of their own, as quantized models have them");
    if (experts_ == SeparateExperts::kUnread) {
      out_.warnings.emplace_back(
          "transformers does not find this family's quantized experts, and loads the model with random ones");
    }
  }

  // Loaders join a layer's routed experts into one module, so they are quantized all or none.
  void find_kept_experts() {
    const bool has_patterns = model_.variable("unquantized").is_true();
    for (const Mapping& mapping : model_.mappings()) {
      for (std::size_t part = 0; part < mapping.hf.size(); ++part) {
        const std::string first = mapping.hf_name(part, 0);
        bool is_kept = is_stack_of_experts(mapping, part);
        if (has_patterns && is_matrix_of_expert(mapping, part)) {
          is_kept = !may_be_quantized(model_, mapping, part);
          for (std::int64_t member = 1; !is_kept && member < mapping.members(); ++member)
            is_kept = is_kept_by_recipe(model_, mapping.hf_name(part, member));
        }
        if (is_kept) kept_experts_.insert(module_of_experts(first));
      }
    }
  }

  void choose_weights() {
    for (Leaf& leaf : out_.tree) {
      if (leaf.tensor) tensors_.emplace(join(leaf.path), &leaf.tensor);
    }
    std::string fused;
    for (const Mapping& mapping : model_.mappings()) {
      for (std::size_t part = 0; part < mapping.hf.size(); ++part) {
        const std::string first = mapping.hf_name(part, 0);
        if (fused.empty() && is_stack_of_experts(mapping, part)) fused = first;
        if (!may_be_quantized(model_, mapping, part) ||
            (is_matrix_of_expert(mapping, part) && kept_experts_.contains(module_of_experts(first))))
          continue;
        for (std::int64_t member = 0; member < mapping.members(); ++member) {
          const auto found = tensors_.find(mapping.hf_name(part, member));
          if (found == tensors_.end() || found->second->shape() != mapping.hf_shape(part) ||
              found->second->bytes() == 0 || !is_wide_float(found->second->dtype()))
            continue;
          plan_.weights.emplace(found->first, plan_.weights.size());
          if (mapping.stacked > 0 && member == 0) expert_shapes_.push_back(found->second->shape());
        }
      }
    }
    if (fused.empty() || !tensors_.contains(fused)) return;
    const bool can_split = with_separate_experts(model_).choices() != model_.choices() && !allows_inexact_;
    out_.warnings.push_back(fmt::format(
        "the routed experts, such as {}, are not quantized: transformers would load random ones in their "
        "place{}",
        printable(fused), can_split ? ". For a server that reads them, --allow inexact quantizes them" : ""));
  }

  // Returns the names of the matrices that a server joins with `name`, and that name too.
  [[nodiscard]] std::vector<std::string> siblings_of(const std::string& name) const {
    const std::string module = name.substr(0, name.size() - kWeightEnding.size());
    const std::string parent = module.substr(0, module.rfind('.') + 1);
    const Value own = module.substr(parent.size());
    std::vector<std::string> largest{name};
    for (const Value& set : known("sibling_weights")) {
      if (std::ranges::count(set.list(), own) == 0) continue;
      auto names = mapped(set.list(), [&](const Value& key) { return parent + key.plain() + ".weight"; });
      if (!tensors_.contains(names[0]) || !tensors_.contains(names[1])) continue;
      std::erase_if(names, [&](const std::string& other) { return !tensors_.contains(other); });
      if (names.size() > largest.size()) largest = std::move(names);
    }
    return largest;
  }

  void group_siblings() {
    decltype(plan_.weights) grouped;
    for (const auto& [name, number] : plan_.weights) {
      const std::vector<std::string> siblings = siblings_of(name);
      if (std::ranges::all_of(siblings,
                              [&](const std::string& other) { return plan_.weights.contains(other); }))
        grouped.emplace(name, plan_.weights.at(siblings.front()));
    }
    plan_.weights = std::move(grouped);
    if (plan_.weights.empty()) throw invalid("it has no weight that --scheme would quantize");
    for (const auto& [name, set] : plan_.weights) {
      Tensor& weight = *tensors_.at(name);
      if (weight.dtype() == DType::kFloat64) weight = cast(weight, DType::kFloat32);
    }
  }

  [[nodiscard]] const Shape& shape_of_weight(const std::string& name) const {
    return tensors_.at(name)->shape();
  }

  void require_fitting_groups() const {
    const auto misfit_of = [&](const WeightScheme& scheme) {
      return std::ranges::find_if(
          plan_.weights, [&](const auto& weight) { return !scheme.fits(shape_of_weight(weight.first)[1]); });
    };
    const auto misfit = misfit_of(*plan_.scheme);
    if (misfit == plan_.weights.end()) return;
    std::vector<std::string> others;
    for (const WeightScheme& scheme : weight_schemes()) {
      if (misfit_of(scheme) == plan_.weights.end()) others.emplace_back(scheme.name);
    }
    throw advise(
        invalid("{} has groups of {}, which do not divide the {} columns of {}", plan_.scheme->name,
                plan_.scheme->rule.columns, shape_of_weight(misfit->first)[1], printable(misfit->first)),
        {}, "choose a scheme that fits this model: " + listed(others));
  }

  [[nodiscard]] bool has_joined_experts() const {
    return !expert_shapes_.empty() && experts_ != SeparateExperts::kModules;
  }

  // Under `quant_method: fp8`, transformers divides a weight evenly among its scales. Where blocks are
  // partial that fails or, if the numbers happen to divide, gives other weights. Under compressed-tensors it
  // fails for joined experts of several blocks.
  void choose_block_spelling() {
    const std::int64_t side = plan_.scheme->rule.rows;
    const auto is_partial = [&](std::int64_t size) { return size > side && size % side != 0; };
    const auto divides_evenly = [&](std::int64_t size) { return size % ceil_div(size, side) == 0; };
    std::string partial;
    bool is_misread = false;
    for (const auto& [name, set] : plan_.weights) {
      const Shape& shape = shape_of_weight(name);
      if (std::ranges::none_of(shape, is_partial)) continue;
      if (partial.empty()) partial = printable(name) + " " + format_shape(shape);
      is_misread = is_misread || std::ranges::all_of(shape, divides_evenly);
    }
    const bool needs_fp8 =
        has_joined_experts() && std::ranges::any_of(expert_shapes_, [&](const Shape& shape) {
          return std::ranges::max(shape) > side;
        });
    const bool has_modules = !expert_shapes_.empty() && experts_ == SeparateExperts::kModules;
    plan_.is_fp8_method = !has_modules && (partial.empty() || (needs_fp8 && !is_misread));
    if (partial.empty()) return;
    if (!plan_.is_fp8_method) {
      out_.notes.push_back(fmt::format(
          "it is spelled as compressed-tensors, since transformers misreads the partial blocks of {} under "
          "quant_method fp8",
          partial));
    }
    if (needs_fp8) {
      out_.warnings.push_back(
          fmt::format("transformers cannot dequantize a mixture of experts with partial blocks, as in {}, "
                      "and stops with an "
                      "error; it loads FP8_DYNAMIC",
                      partial));
    }
  }

  // Files may spell a module otherwise than transformers, whose names are the recipe's plain ones.
  [[nodiscard]] KeptModules with_plain_names(KeptModules modules) const {
    BoundRecipe plain = model_;
    if (refusal_of([&] { plain.choose({{"prefix", "plain"}}); })) return modules;
    std::map<std::string, Mapping> plain_mappings;
    for (const Mapping& mapping : plain.mappings()) plain_mappings.emplace(mapping.maxtext[0], mapping);
    Tree tree;
    std::set<std::string> quantized;
    for (const Mapping& mapping : model_.mappings()) {
      const auto other = plain_mappings.find(mapping.maxtext[0]);
      if (other == plain_mappings.end() || other->second.hf.size() != mapping.hf.size()) continue;
      for (std::size_t part = 0; part < mapping.hf.size(); ++part) {
        const auto found = tensors_.find(mapping.hf_name(part, 0));
        if (found == tensors_.end()) continue;
        tree.push_back({{{other->second.hf_name(part, 0)}}, *found->second});
        if (plan_.weights.contains(found->first)) quantized.insert(other->second.hf_name(part, 0));
      }
    }
    KeptModules more = modules_of(tree, [&](const std::string& name) { return quantized.contains(name); });
    modules.quantized.merge(more.quantized);
    modules.kept.merge(more.kept);
    return modules;
  }

  void state_quantization() {
    const WeightScheme& scheme = *plan_.scheme;
    if (scheme.rule.rows > 1) choose_block_spelling();
    KeptModules modules =
        modules_of(out_.tree, [&](const std::string& name) { return plan_.weights.contains(name); });
    // On a GPU, transformers makes up scales for a module of experts that is not listed by its own name.
    modules.kept.insert(kept_experts_.begin(), kept_experts_.end());
    const bool divides_inputs = std::ranges::all_of(plan_.weights, [&](const auto& weight) {
      return shape_of_weight(weight.first)[1] % std::max<std::int64_t>(scheme.rule.columns, 1) == 0;
    });
    Value quantization =
        plan_.is_fp8_method
            ? fp8_method_config(scheme.rule.rows, modules_to_not_convert(modules))
            : compressed_tensors_config(scheme, ignored_modules(with_plain_names(modules)), divides_inputs);
    if (scheme.rule.kind == CodeKind::kNvFloat4 && has_joined_experts()) {
      if (!allows_inexact_) quantization = with_experts_guard(quantization);
      out_.warnings.push_back(fmt::format(
          "transformers ignores the global scales of NVFP4 experts, and {}",
          allows_inexact_ ? "loads a wrong model without a word"
                          : fmt::format("would load a wrong model. The group {} in config.json applies to no "
                                        "weight, and makes it stop with an error; it loads MXFP4A16",
                                        kExpertsGuard)));
    }
    if (scheme.rule.bits() == 4 && has_joined_experts() && !kept_experts_.empty()) {
      out_.warnings.push_back(fmt::format(
          "transformers stops with an error if only some layers have 4-bit experts, and {} is not quantized",
          printable(*kept_experts_.begin())));
    }
    // The export of a quantized source has noted the removal of its field, which is now written again.
    std::erase_if(out_.notes,
                  [](const std::string& note) { return fits(note, "*has no quantization_config*"); });
    Value::Map fields = without_quantization(config_).map();
    fields["quantization_config"] = quantization;
    out_.config = config_text(fields);
  }

  Converted& out_;
  bool allows_inexact_;
  Value config_;
  BoundRecipe model_;
  SeparateExperts experts_;
  SchemePlan plan_;
  std::unordered_map<std::string, Tensor*> tensors_;  // those of `out_`, by name
  std::vector<Shape> expert_shapes_;                  // one for each stack of experts that is quantized
  std::set<std::string> kept_experts_;                // the modules of those that are not
};

}  // namespace

bool may_be_quantized(const BoundRecipe& model, const Mapping& mapping, std::size_t part) {
  const std::string name = mapping.hf_name(part, 0);
  const std::string& path = mapping.maxtext[0];
  if (!name.ends_with(kWeightEnding) || mapping.hf_shape(part).size() != 2 || mapping.rule->dtype ||
      !fits(path, "params/decoder/layers_*") || (mapping.stacked == 0 && !path.ends_with("kernel")))
    return false;
  // A linear layer has its inputs last, and MaxText's kernel has them first.
  const Pattern& kernel = mapping.rule->axes.maxtext[0];
  const std::set<std::string> inputs = names_in(mapping.rule->axes.hf[part].back());
  const auto is_input = [&](const std::string& axis) { return inputs.contains(axis); };
  const std::size_t first = mapping.stacked > 0 ? 1 : 0;
  if (kernel.size() <= first || std::ranges::none_of(names_in(kernel[first]), is_input)) return false;
  const auto keeps = [&](const std::string& text) {
    return is_known("unquantized_weights", text) || is_kept_by_recipe(model, text);
  };
  return !keeps(name) && !keeps(path);
}

BoundRecipe with_separate_experts(BoundRecipe model) {
  refusal_of([&] {
    BoundRecipe separate = model;
    separate.choose({{"expert_form", "separate"}});
    model = separate;
  });
  return model;
}

SchemePlan plan_scheme(Converted& out, const ConvertOptions& options) {
  return SchemePlanner(out, options).run();
}

}  // namespace tensorferry
