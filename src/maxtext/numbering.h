// Converts between a layer's number and its place among a model's segments and blocks.
#pragma once
#include "maxtext/layers.h"
#include "maxtext/unstack.h"

namespace tensorferry {

// Where one layer is in a model.
struct LayerPlace {
  const Site* site = nullptr;  // null if the layout has no place for the layer
  Coordinates at;
  Shape stack;  // the sizes of the site's layer axes
};

// Throws Error if the place depends on the length of a block, and nothing tells that.
[[nodiscard]] LayerPlace locate_layer(std::int64_t layer, const LayerPlan& plan, Layout layout);

// Gives pieces their layer numbers. A tree may hold only some of the layers, as an adapter does, so the sizes
// are the larger of what it shows and what is known.
class Numbering {
 public:
  // Throws Error if a whole segment is absent, and `known` does not have it either.
  Numbering(const std::vector<Piece>& pieces, LayerPlan known);

  [[nodiscard]] const LayerPlan& plan() const { return plan_; }
  [[nodiscard]] std::int64_t layer_of(const Piece& piece) const;

 private:
  LayerPlan plan_;
  std::vector<LayerSegment> segments_;
  std::vector<std::int64_t> starts_;  // the first layer of each segment, and then the first trailing one
};

}  // namespace tensorferry
