// A checkpoint of any format and layout as a network that can be run.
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
  std::optional<DType> original_dtype;  // of the model that a MaxText checkpoint was made from, if it tells
  bool is_reworked = false;  // a conversion has rounded its weights, or merged an adapter into them
  std::vector<std::string> notes;
};

// `memory` is what the network will get. Throws Error unless the checkpoint is whole, and has exactly the
// model's tensors.
[[nodiscard]] LoadedNetwork load_network(Checkpoint checkpoint, const ModelOptions& options,
                                         const AdapterOptions& adapter, const Resources& resources,
                                         std::int64_t memory);

// The part of the budget that is left for networks.
[[nodiscard]] std::int64_t network_memory(const Resources& resources);

}  // namespace tensorferry
