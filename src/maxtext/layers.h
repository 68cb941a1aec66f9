// Converts between MaxText's layer layouts. This applies to weights, optimizer state and adapters alike.
//
// Every conversion goes through the flat form: layer i of the model is at `decoder/layers_{i}`, whatever
// group, block or half it has in MaxText, and nothing is stacked. Keys before `decoder` are kept as they are.
// A model that has no `decoder` gets one for its layers.
#pragma once
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/tree.h"
#include "tensorferry/options.h"

namespace tensorferry {

struct LayerPattern;

// Consecutive blocks that are alike.
struct LayerSegment {
  std::int64_t blocks = 0;
  std::int64_t cycle = 0;

  friend bool operator==(const LayerSegment&, const LayerSegment&) = default;
};

// How one model arranges its layers. A number that the pattern has no use for is ignored.
struct LayerPlan {
  std::shared_ptr<const LayerPattern> pattern;
  std::int64_t layers = 0;   // as config.json counts them
  std::int64_t cycle = 0;    // layers in a repeating block; 0 for the pattern's own number
  std::int64_t leading = 0;  // layers before the first block
  std::vector<LayerSegment> segments;
  Path borrowed;                     // a module that some layers lack; see borrowed.h
  std::set<std::int64_t> borrowers;  // those layers
  bool always_copies = false;        // they hold copies of it in the unscanned layout too
};

// Returns the plan of layers that are all alike. Its unscanned layout is the flat form.
[[nodiscard]] LayerPlan uniform_plan(std::int64_t layers);

struct FlatTree {
  Tree tree;
  std::optional<Layout> layout;   // the layout that was found; nullopt for a tree with no layers
  std::optional<LayerPlan> plan;  // the tree's arrangement; nullopt if its pattern is ambiguous
  LayerPlan as_found;           // with it, place_layers() gives the tree's own keys and axes, however unusual
  bool has_one_layout = false;  // MaxText has the same tree whatever scan_layers says
  std::vector<std::string> notes;  // old or faulty forms that were read, and what was assumed
  std::string old_naming;          // the keys of one layer that current MaxText has renamed, or empty
  std::string needs;         // the argument with which MaxText loads `old_naming` all the same, or empty
  std::string odd_stacking;  // how its stacks differ from those that place_layers() makes, or empty
};

// Accepts any layout and any naming of it. `known` resolves what the tree leaves ambiguous. A different
// number of layers than in `known` is not an error here, since the matcher reports it. A tree whose pattern
// is ambiguous is still flattened. Throws Error for pipeline-parallel layers, and for stacks that disagree.
[[nodiscard]] FlatTree flatten_layers(Tree tree, const std::optional<LayerPlan>& known);

// Returns nullopt if the tree has no layers, or has them in an unknown layout.
[[nodiscard]] std::optional<Layout> layout_of(const Tree& tree);

// Converts the flat form to a layout that MaxText loads. Throws Error if layers that share a stack differ.
[[nodiscard]] Tree place_layers(Tree flat, LayerPlan plan, Layout layout);

}  // namespace tensorferry
