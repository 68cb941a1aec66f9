// The view step of `convert`: chooses what to do with a checkpoint, and returns its tree as it is to be
// stored.
#pragma once
#include "weights/export.h"

namespace tensorferry {

// Uses `to`, `layout`, `dtype`, `params_only`, `multimodal`, `adapter` and `model` of the options. Throws
// Error, which starts with "cannot convert", if a tensor is missing, unexpected or of the wrong shape.
[[nodiscard]] Converted translate(Checkpoint source, const ConvertOptions& options);

}  // namespace tensorferry
