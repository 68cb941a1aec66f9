// Merges an adapter into a model, lazily and under the model's own names.
#pragma once
#include "lora/adapter.h"

namespace tensorferry::lora {

// Changes `base.tree`, and adds to the notes, warnings and left-out leaves of `out`, whose target is set.
// Returns the text of config.json if that has to change too. Throws Error::Kind::kMismatch if the adapter is
// not one for this model.
std::optional<std::string> merge_adapter(Checkpoint& base, Adapter adapter, const ConvertOptions& options,
                                         Converted& out);

// The same with the adapter that `options` name or, if they name none, with the factors that `base` holds.
std::optional<std::string> merge_named(Checkpoint& base, const ConvertOptions& options, Converted& out);

}  // namespace tensorferry::lora
