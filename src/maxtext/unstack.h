// Cuts the stacked tensors of a tree into single layers, finding each one's layer axis.
#pragma once
#include <string>
#include <vector>

#include "maxtext/address.h"
#include "maxtext/paths.h"

namespace tensorferry {

// A leaf inside the layers.
struct Layered {
  const Leaf* leaf;
  Address address;
  Role role;
  const Site* site = nullptr;

  // RNG state and empty containers may belong to a whole block. They then stay where they are.
  [[nodiscard]] bool needs_site() const { return leaf->tensor && role != Role::kRandom; }
};

// One layer's slice of a Layered leaf.
struct Piece {
  const Layered* item;
  Tensor tensor;
  Coordinates at;
};

struct Unstacked {
  std::vector<Piece> pieces;
  std::vector<const Leaf*> unplaced;  // the leaves that belong to no single layer
  int axis = 1;                       // the first layer axis of the parameters
  std::string odd_axis;               // how the layer axes differ from current MaxText's, or empty
};

// The result points into `items`. Throws Error if the tensors of a site disagree on its number of layers.
[[nodiscard]] Unstacked unstack_layers(const std::vector<Layered>& items, int usual_axis);

}  // namespace tensorferry
