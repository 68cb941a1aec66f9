#include "lora/merge_rest.h"

#include <fmt/format.h>

#include "core/text.h"

namespace tensorferry::lora {

void merge_into_rest(const std::set<Path>& taken, ConvertOptions options, Merged& merged, Converted& out) {
  if (taken.empty() || merged.unplaced.empty()) return;
  Checkpoint whole = *out.original;
  std::map<Path, Tensor> stored;
  for (const Leaf& leaf : whole.tree) stored[leaf.path] = leaf.tensor;
  options.model.allow.base = true;  // The source has been checked, and is the adapter's real base.
  std::ignore = merge_named(whole, options, merged.adapter.get());
  std::map<Path, Tensor> changed;
  for (const Leaf& leaf : whole.tree) {
    const auto before = stored.find(leaf.path);
    if (taken.contains(leaf.path) && before != stored.end() && &before->second.node() != &leaf.tensor.node())
      changed[leaf.path] = leaf.tensor;
  }
  for (Leaf& leaf : out.tree) {
    if (changed.contains(leaf.path)) leaf.tensor = changed.at(leaf.path);
  }
  std::erase_if(merged.left_out, [&](const LeftOut& leaf) { return merged.unplaced.contains(leaf.name); });
  out.notes.push_back(fmt::format("the adapter is also merged into {} of the original",
                                  counted(std::ssize(changed), "weight")));
}

}  // namespace tensorferry::lora
