// Takes an adapter from PEFT's form to MaxText's, and back.
#pragma once
#include "lora/adapter.h"

namespace tensorferry::lora {

[[nodiscard]] Converted import_adapter(Adapter adapter, const ConvertOptions& options);
[[nodiscard]] Converted export_adapter(Adapter adapter, const ConvertOptions& options);

// Records the settings of MaxText's factors, which are in `out.tree` of a model with that many layers (or 0).
// If they are there alone, it gives the arguments that load them.
void keep_adapter(const Adapter& adapter, bool is_alone, std::int64_t layers, Converted& out);

}  // namespace tensorferry::lora
