// The view and match steps of a restore, which fit a checkpoint's tensors to the leaves of the caller's tree.
#pragma once
#include "format/checkpoint.h"
#include "train/reconcile.h"

namespace tensorferry {

struct AdaptOptions {
  Leniency leniency;
  ModelOptions model;
  Resources resources;
};

struct Adapted {
  // Has one leaf for each of the target's, with the same path. A kNone leaf is absent, and keeps its initial
  // value. A dtype differs from the target's only where the caller must convert a number and check that it
  // can.
  Tree leaves;
  std::vector<std::string> notes;     // a note for each routine adaptation
  std::vector<std::string> warnings;  // what is left as it was, or left behind, though it may matter
};

// `target` has only tensors, which need no data, and strings. No tensor data is read. Throws Error, with one
// diagnosis, if the checkpoint does not fit or its files are not all there.
[[nodiscard]] Adapted adapt(const Checkpoint& checkpoint, const Tree& target, const AdaptOptions& options);

// Converts a PEFT adapter to the factors of the library whose model `target` is, or else to MaxText's, with
// its record as their metadata. Returns any other checkpoint unchanged. If `model` has no config, this uses
// the config of the checkpoint at `base`, if any.
[[nodiscard]] Checkpoint with_factors_for(Checkpoint checkpoint, const Tree& target, const std::string& base,
                                          Layout layout, ModelOptions model);

}  // namespace tensorferry
