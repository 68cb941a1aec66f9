#include "weights/rest.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/text.h"
#include "engine/sums.h"
#include "format/hf/quantized.h"
#include "format/hf/wrappers.h"
#include "kernel/checksum.h"
#include "view/views.h"
#include "weights/constants.h"

namespace tensorferry {
namespace {

// These bound the requests that a sample takes. Records depend on them.
constexpr std::size_t kTensorsInSample = 128;
constexpr std::int64_t kValuesInSample = 1 << 14;

std::set<std::string> names_in(const Tree& tree) {
  std::set<std::string> names;
  for (const Leaf& leaf : tree) names.insert(join(leaf.path));
  return names;
}

// Returns the names of what every checkpoint of the model holds.
std::set<std::string> text_names(BoundRecipe model) {
  model.set_multimodal(false);
  model.bind_tensors({});  // The rules for a prediction layer apply only where its tensors are.
  std::set<std::string> names = names_in(expected_hf(model.mappings(), DType::kBfloat16));
  for (const BoundRecipe::Duplicate& duplicate : model.duplicates()) names.insert(duplicate.name);
  names.merge(names_in(constants_of(model)));
  return names;
}

std::string part_of(const std::string& name, const std::set<std::string>& text) {
  for (std::size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
    const std::string start = name.substr(0, dot + 1);
    const auto next = text.lower_bound(start);
    if (next == text.end() || !next->starts_with(start)) return name.substr(0, dot);
  }
  return name;
}

// Returns the sum of a sample of `part` and, if `is_whole`, a space and the sum of all of it.
std::map<std::string, std::string> sums_of(const std::map<std::string, Tree>& parts,
                                           const std::map<std::string, bool>& is_whole,
                                           const Resources& resources) {
  std::vector<Summand> summands;
  std::map<std::string, std::uint32_t> types;
  for (const auto& [part, has_all] : is_whole) {
    const Tree& tree = parts.at(part);
    for (std::size_t i = 0; i < tree.size(); ++i) {
      const Tensor& tensor = tree[i].tensor;
      const std::string type = fmt::format("{} {}", join(tree[i].path), fmt::join(tensor.shape(), " "));
      const std::uint32_t multiplier = crc32c(bytes_of(type)) | 1;
      types[part] += multiplier;
      const std::int64_t size = volume(tensor.shape());
      if (!is_wide_float(tensor.dtype()) || size == 0) continue;
      const Tensor flat = reshape(tensor, {size});
      if (has_all) summands.push_back({flat, "all " + part, multiplier});
      if (i % ceil_div(std::ssize(tree), kTensorsInSample) == 0)
        summands.push_back(
            {slice(flat, 0, 0, std::min(size, kValuesInSample)), "sample " + part, multiplier});
    }
  }
  std::map<std::string, std::uint32_t> values = add_up(std::move(summands), resources);
  std::map<std::string, std::string> sums;
  for (const auto& [part, has_all] : is_whole) {
    sums[part] = fmt::format("{:08x}", types[part] + values["sample " + part]);
    if (has_all) sums[part] += fmt::format(" {:08x}", values["all " + part]);
  }
  return sums;
}

}  // namespace

RestOfModel::RestOfModel(Tree stored, const ModelWeights& weights, std::optional<DType> dtype) {
  const std::set<std::string> text = text_names(weights.model);
  std::ignore = remove_wrappers(stored, true);
  BoundRecipe model = weights.model;
  model.bind_tensors(stored);
  Tree kept = stored;
  std::set<std::string> unplaced;
  for (const LeftOut& leaf : model.leave_out(kept, Naming::kHuggingFace)) unplaced.insert(leaf.name);
  std::erase_if(stored, [&](const Leaf& leaf) {
    const std::string name = join(leaf.path);
    return !leaf.tensor || !unplaced.contains(name) || is_known("rebuilt_tensors", name);
  });
  std::ignore = dequantize_tree(stored, weights.quantization, dtype);
  for (Leaf& leaf : stored) {
    const std::string part = part_of(join(leaf.path), text);
    left_out_.insert(part);
    parts_[part].push_back(std::move(leaf));
  }

  // A conversion may carry these, and a run then do without them.
  const std::set<std::string> expected = names_in(weights.expected());
  for (const Tree* tree : {&weights.found.tree, &weights.duplicates}) {
    for (const Leaf& leaf : *tree) {
      const std::string name = join(leaf.path);
      if (!text.contains(name) && (tree == &weights.duplicates || expected.contains(name)))
        parts_[part_of(name, text)].push_back(leaf);
    }
  }
  for (auto& [part, tree] : parts_)
    std::ranges::sort(tree, {}, [](const Leaf& leaf) { return join(leaf.path); });
}

std::map<std::string, std::string> RestOfModel::fingerprints(bool only_samples,
                                                             const Resources& resources) const {
  std::map<std::string, bool> is_whole;
  for (const auto& [part, tree] : parts_) is_whole[part] = !only_samples && left_out_.contains(part);
  return sums_of(parts_, is_whole, resources);
}

std::vector<std::string> RestOfModel::differing_parts(const std::map<std::string, std::string>& recorded,
                                                      const std::set<std::string>& skipped, bool only_samples,
                                                      const Resources& resources) const {
  std::map<std::string, bool> is_whole;
  std::vector<std::string> differing;
  for (const auto& [part, sums] : recorded) {
    if (skipped.contains(part)) continue;
    if (parts_.contains(part)) {
      is_whole[part] = !only_samples && sums.find(' ') != std::string::npos;
    } else {
      differing.push_back(part);
    }
  }
  for (const auto& [part, sums] : sums_of(parts_, is_whole, resources)) {
    if (!recorded.at(part).starts_with(sums)) differing.push_back(part);
  }
  return differing;
}

ConversionRecord record_as_original(const Checkpoint& source, const ModelWeights& weights, bool only_samples,
                                    const Resources& resources) {
  // A tower may be quantized in a way that cannot be undone, and the text model converts all the same.
  const auto rest = probe([&] { return std::optional(RestOfModel(source.tree, weights)); });
  if (!rest || rest->parts().empty() || !source.location.store) return {};
  return {.original = source.location.resolved().path,
          .original_sums =
              rest->fingerprints(only_samples || source.location.store->traits().is_remote, resources)};
}

std::vector<std::string> edit_config_of_whole(BoundRecipe& model) {
  BoundRecipe whole = model;
  whole.set_maxtext_source(/*is_recorded=*/true, /*is_complete=*/true);
  whole.set_multimodal(true);
  std::vector<std::string> notes = whole.edit_config_for_export();
  model.set_config(whole.config());
  return notes;
}

}  // namespace tensorferry
