// Keeps the count of prediction layers in a config in step with the layers that an export has.
#pragma once
#include <functional>

#include "weights/export.h"

namespace tensorferry {

// Sets to `count` each field of `config` that states another, for which is_wrong(stated, count) holds.
// Returns the result, and makes it the config of `out` if it differs.
Value recount_predictions(const Value& config, std::int64_t count,
                          const std::function<bool(std::int64_t, std::int64_t)>& is_wrong, Converted& out);

// Returns whether a Hugging Face name lies in the layer that follows all those that `model` has rules for.
[[nodiscard]] bool is_in_next_layer(const std::string& name, const BoundRecipe& model);

}  // namespace tensorferry
