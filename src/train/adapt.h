// The view and match steps of a restore: a checkpoint's tensors as the leaves of the caller's tree.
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
  // For each leaf of the target, with its path. One of the kind kNone is absent, and keeps its initial value.
  // A dtype differs from the target's only where the caller has to convert a number, and check that it can.
  Tree leaves;
  std::vector<std::string> notes;  // every adaptation
};

// `target` has only tensors, which need no data, and strings. No tensor data is read. Throws Error, with one
// diagnosis, if the checkpoint does not fit or its files are not all there.
[[nodiscard]] Adapted adapt(const Checkpoint& checkpoint, const Tree& target, const AdaptOptions& options);

// A PEFT adapter as MaxText's factors, with its record as their metadata. Any other checkpoint stays as it
// is. Where `model` has no config, that of the checkpoint at `base` is used, if it has one.
[[nodiscard]] Checkpoint with_maxtext_factors(Checkpoint checkpoint, const std::string& base, Layout layout,
                                              ModelOptions model);

}  // namespace tensorferry
