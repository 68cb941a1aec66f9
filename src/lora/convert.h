// Takes an adapter from PEFT's form to MaxText's, and back. Each fills all of `out` but its target.
#pragma once
#include "lora/adapter.h"

namespace tensorferry::lora {

void import_adapter(Adapter adapter, const ConvertOptions& options, Converted& out);
void export_adapter(Adapter adapter, const ConvertOptions& options, Converted& out);

// Records the settings of MaxText's factors, which are in `out.tree` of a model with that many layers (or 0).
// If they are there alone, it gives the arguments that load them.
void keep_adapter(const Adapter& adapter, bool is_alone, std::int64_t layers, Converted& out);

}  // namespace tensorferry::lora
