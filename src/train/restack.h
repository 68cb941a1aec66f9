// Changes the layer layout of a tree that stays in the caller's memory: says what to slice and stack.
#pragma once
#include "core/tree.h"
#include "tensorferry/options.h"

namespace tensorferry {

// One leaf of the result. It is either several inputs stacked, or a box of one input.
struct Restacked {
  Path path;
  Shape shape;
  std::vector<std::size_t> inputs;  // in the order of their layers
  Box box;                          // the part of each input that is used
  Shape axes;  // the input axis for each axis of the result; -1 if there is none or its size is 1
};

struct RestackOptions {
  Layout layout = Layout::kScanned;
  bool is_cache = false;          // all layers share one stack, on axis 0, as in MaxText's inference engine
  std::int64_t dense_layers = 0;  // the number of dense layers, which a stacked cache does not show
  ModelOptions model;
};

// Every leaf of `tree` is an array, of which only the type is used.
[[nodiscard]] std::vector<Restacked> restack(Tree tree, const RestackOptions& options);

}  // namespace tensorferry
