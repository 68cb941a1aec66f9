// Multi-token-prediction layers. MaxText makes them only if a run sets mtp_num_layers, and otherwise ignores
// those of a checkpoint, so a model is complete with or without them.
#pragma once
#include "core/tree.h"
#include "tensorferry/convert.h"

namespace tensorferry {

// Removes from `tree` the prediction layers of which `wanted` has no leaf, and returns their leaves. The
// trees may have any wrapping and layout.
std::vector<LeftOut> leave_out_predictions(Tree& tree, const Tree& wanted);

}  // namespace tensorferry
