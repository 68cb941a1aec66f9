// Converts an adapter between PEFT's form, MaxText's and those of other libraries.
#pragma once
#include "lora/adapter.h"

namespace tensorferry::lora {

[[nodiscard]] Converted import_adapter(Adapter adapter, const ConvertOptions& options);
[[nodiscard]] Converted export_adapter(Adapter adapter, const ConvertOptions& options);

// The result has the library's plain paths (weights/library_tree.h). With `has_unit_scale` the adapter's
// scale is folded into its factors.
[[nodiscard]] Converted adapter_for_library(Adapter adapter, const Library& library, bool has_unit_scale,
                                            const ConvertOptions& options);

// Records the settings of the MaxText factors in `out.tree`. `layers` is the model's number of layers, or 0
// if unknown. With `is_alone`, the tree has no base, and `out` gets the arguments that load the factors.
void keep_adapter(const Adapter& adapter, bool is_alone, std::int64_t layers, Converted& out);

}  // namespace tensorferry::lora
