// Loads a checkpoint of any format and layout as a Network.
#pragma once
#include <set>

#include "format/checkpoint.h"
#include "forward/network.h"

namespace tensorferry {

struct LoadedNetwork {
  std::string path;
  std::string family;
  std::unique_ptr<Network> network;
  ModelFiles files;
  Value config;
  std::set<std::string> folded;         // the tensors into which MaxText folds a scale or an offset
  std::optional<DType> original_dtype;  // the dtype before conversion to MaxText, if it is recorded
  bool was_rounded = false;  // whether a conversion rounded the weights or merged an adapter into them
  std::vector<std::string> notes;
};

// `memory` is the budget that the network will get. Throws Error unless the checkpoint is complete and has
// exactly the model's tensors. `original` is another checkpoint of the model, by which to measure its
// ordering.
[[nodiscard]] LoadedNetwork load_network(Checkpoint checkpoint, const ModelOptions& options,
                                         const AdapterOptions& adapter, const Resources& resources,
                                         std::int64_t memory, const Checkpoint* original = nullptr);

// Returns the part of the memory budget that is left for networks.
[[nodiscard]] std::int64_t network_memory(const Resources& resources);

}  // namespace tensorferry
