#include "weights/layout.h"

#include <algorithm>

#include "core/error.h"

namespace tensorferry {

Layout layout_for(const BoundRecipe& model, std::optional<Layout> asked) {
  const auto is_unscanned = [&](const auto& argument) {
    return argument.first == "scan_layers" && model.evaluate(argument.second) == Value(false);
  };
  if (std::ranges::none_of(model.recipe().arguments, is_unscanned)) return asked.value_or(Layout::kScanned);
  if (asked != Layout::kScanned) return Layout::kUnscanned;
  throw advise(invalid("MaxText cannot scan this model's layers{}",
                       model.is_multimodal() ? " while it has its vision tower" : ""),
               {}, "pass --layout unscanned");
}

}  // namespace tensorferry
