// Where a MaxText tree keeps its layers. This applies to weights, optimizer moments and adapters alike.
//
// The flat form stands between all layouts: layer i of the model is at `decoder/layers_{i}`, whatever group,
// block or half it has in MaxText, and nothing is stacked. Keys before `decoder` are kept as they are.
#pragma once
#include <optional>
#include <string>
#include <vector>

#include "core/tree.h"
#include "tensorferry/options.h"

namespace tensorferry {

// How one model arranges its layers.
struct LayerPlan {
  std::string scheme;             // a scheme of recipes/layers.yaml
  std::int64_t layers = 0;        // as config.json counts them
  std::int64_t cycle = 0;         // layers in a repeating block; 0 for the scheme's own number
  std::int64_t dense_layers = 0;  // the size of the first group, in a scheme with two
};

struct FlatTree {
  Tree tree;
  std::optional<Layout> layout;    // the one that was found; nothing for a tree with no layers
  std::optional<LayerPlan> plan;   // what the tree holds; nothing where it cannot tell its scheme
  std::vector<std::string> notes;  // old or faulty forms that were read, and what was assumed
  std::string old_naming;          // the keys of one layer that today's MaxText names otherwise, or empty
  std::string odd_stacking;        // how its stacks differ from those that place_layers() makes, or empty
};

// Reads any layout and any naming of it. `known` settles what the tree alone cannot; a tree with another
// number of layers than `known` is no error here, and the matcher names it. A tree that cannot tell its
// scheme is flattened all the same. Throws Error for a pipeline's layers, and for stacks that disagree.
[[nodiscard]] FlatTree flatten_layers(Tree tree, const std::optional<LayerPlan>& known);

// Returns nothing for a tree that has no layers, or has them in no known way.
[[nodiscard]] std::optional<Layout> layout_of(const Tree& tree);

// From the flat form to the layout that MaxText loads. Throws Error if layers that share a stack differ.
[[nodiscard]] Tree place_layers(Tree flat, LayerPlan plan, Layout layout);

}  // namespace tensorferry
