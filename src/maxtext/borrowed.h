// Modules that a layer borrows from an earlier one, such as an indexer that several layers share.
//
// The flat form has such a module only in the layer that owns it. The layers of a stack must be alike, so
// there the others hold copies, which MaxText never uses. LayerPlan says which they are.
#pragma once
#include "maxtext/layers.h"

namespace tensorferry {

// Removes those copies from the flat form, and returns whether it had any.
bool remove_borrowed(Tree& flat, const LayerPlan& plan);

// Gives each layer of the flat form a copy of what it borrows.
void add_borrowed(Tree& flat, const LayerPlan& plan);

}  // namespace tensorferry
