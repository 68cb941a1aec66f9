#include <algorithm>

#include "engine/compare.h"
#include "format/any/open.h"
#include "format/orbax/reader.h"
#include "ops/convert/conversion.h"
#include "ops/convert/quantizing.h"
#include "weights/tokenizer_files.h"

namespace tensorferry {
namespace {

bool has_the_files(const Converted& wanted, const Checkpoint& found) {
  const auto holds = [&](const std::string& name, const std::string& content) {
    return found.files.contains(name) && found.files.at(name).read(kGiB) == content;
  };
  if (wanted.to == Target::kPeft)
    return (found.location / kAdapterConfigFile).read(kGiB) == wanted.adapter_config;
  if (wanted.config && !holds(kConfigFile, *wanted.config)) return false;
  if (wanted.generation_config && !holds(kGenerationConfigFile, *wanted.generation_config)) return false;
  return std::ranges::all_of(wanted.files, [&](const auto& file) {
    return (file.first == kConfigFile && wanted.config) || holds(file.first, file.second.read(kGiB));
  });
}

bool has_the_values(const Tree& wanted, Tree found, const Resources& resources) {
  adopt_keys(found, wanted);
  const Match pairs = match(found, wanted);
  if (!pairs.ok()) return false;
  std::vector<Tensor> tensors;
  for (const Match::Pair& pair : pairs.matched) {
    const Leaf& ours = wanted[pair.expected];
    const Leaf& theirs = found[pair.found];
    if (ours.tensor ? ours.tensor.dtype() != theirs.tensor.dtype()
                    : ours.kind != theirs.kind || ours.text != theirs.text)
      return false;
    if (ours.tensor) append(tensors, {ours.tensor, theirs.tensor});
  }
  return same_bits(std::move(tensors), resources);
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
         (conversion.output.quantizer != nullptr
              ? holds_quantized(found.tree, *conversion.output.quantizer, conversion.options.resources)
              : has_the_values(conversion.converted.tree, found.tree, conversion.options.resources));
} catch (const Error& error) {
  if (!is_about_input(error)) throw;
  return false;
}

}  // namespace tensorferry
