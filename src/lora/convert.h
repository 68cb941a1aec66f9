// Converts an adapter from PEFT's form to MaxText's, and back.
#pragma once
#include "lora/adapter.h"

namespace tensorferry::lora {

[[nodiscard]] Converted import_adapter(Adapter adapter, const ConvertOptions& options);
[[nodiscard]] Converted export_adapter(Adapter adapter, const ConvertOptions& options);

// Records the settings of the MaxText factors in `out.tree`. `layers` is the model's number of layers, or 0
// if unknown. With `is_alone`, the tree has no base, and `out` gets the arguments that load the factors.
void keep_adapter(const Adapter& adapter, bool is_alone, std::int64_t layers, Converted& out);

}  // namespace tensorferry::lora
