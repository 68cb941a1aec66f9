#include "ops/convert/finished.h"

#include <algorithm>

#include "core/error.h"
#include "format/any/open.h"
#include "format/model_files.h"
#include "format/orbax/reader.h"
#include "ops/diff/diff.h"

namespace tensorferry {
namespace {

bool has_the_files(const Converted& wanted, const Checkpoint& found) {
  const auto holds = [&](const std::string& name, const std::string& content) {
    return found.files.contains(name) && found.files.at(name).read(kGiB) == content;
  };
  if (wanted.to == Target::kPeft)
    return (found.location / kAdapterConfigFile).read(kGiB) == wanted.adapter_config;
  if (wanted.config && !holds(kConfigFile, *wanted.config)) return false;
  return std::ranges::all_of(wanted.files, [&](const auto& file) {
    return (file.first == kConfigFile && wanted.config) || holds(file.first, file.second.read(kGiB));
  });
}

bool has_the_values(const Tree& wanted, const Tree& found, const Resources& resources) {
  std::map<std::string, const Leaf*> by_name;
  for (const Leaf& leaf : found) by_name[join(leaf.path)] = &leaf;
  if (wanted.size() != found.size()) return false;
  std::vector<Tensor> pairs;
  for (const Leaf& leaf : wanted) {
    const Leaf* other = by_name[join(leaf.path)];
    if (other == nullptr || !leaf.tensor != !other->tensor) return false;
    if (!leaf.tensor) {
      if (leaf.kind != other->kind || leaf.text != other->text) return false;
      continue;
    }
    if (leaf.tensor.dtype() != other->tensor.dtype() || leaf.tensor.shape() != other->tensor.shape())
      return false;
    pairs.insert(pairs.end(), {leaf.tensor, other->tensor});
  }
  std::vector<Difference> results(pairs.size() / 2);
  compare_values(std::move(pairs), {.resources = resources}, results);
  return std::ranges::all_of(results, [](const Difference& result) { return result.values == 0; });
}

bool has_the_step(const Converted& wanted, const Checkpoint& found, const Resources& resources) {
  const auto has_file = [&](const auto& file) {
    return found.step_files.contains(file.first) &&
           found.step_files.at(file.first).read(kGiB) == file.second.read(kGiB);
  };
  const auto has_tree = [&](const ItemTree& other) {
    return has_the_values(other.tree, orbax::open_other_item(found, other.name).tree, resources);
  };
  return found.step_content.metadata == step_metadata(wanted) &&
         std::ranges::all_of(wanted.item_files, has_file) &&
         std::ranges::all_of(wanted.other_trees, has_tree);
}

}  // namespace

bool is_finished(const Conversion& conversion) try {
  const Checkpoint found = open_checkpoint(conversion.output.tree);
  return is_orbax(conversion.converted.to) == (found.format == Checkpoint::Format::kOrbax) &&
         found.provenance == conversion.converted.provenance &&
         (!conversion.output.files_prefix || has_the_files(conversion.converted, found)) &&
         (!is_orbax(conversion.converted.to) ||
          has_the_step(conversion.converted, found, conversion.options.resources)) &&
         has_the_values(conversion.converted.tree, found.tree, conversion.options.resources);
} catch (const Error& error) {
  if (error.kind() == Error::Kind::kCancelled || error.kind() == Error::Kind::kIo) throw;
  return false;
}

}  // namespace tensorferry
