#include "ops/translate/expect.h"

#include "ops/translate/exchange.h"

namespace tensorferry {

Expectation expect(const Checkpoint& checkpoint, const ModelOptions& options) {
  Resolved resolved = require_model(checkpoint, options, Prefer::kNamed);
  Model& model = resolved.model;
  Translation sifted{.notes = std::move(resolved.notes)};
  std::optional<Unwrapped> maxtext = unwrap_weights(checkpoint.tree);
  if (maxtext) {
    sift_maxtext(std::move(*maxtext), Record::read(checkpoint.provenance), model, sifted);
  } else {
    sift_hf(checkpoint.tree, resolved, sifted);
  }
  return {model.recipe().name,
          model.plan(),
          maxtext.has_value(),
          std::move(sifted.tree),
          (maxtext ? expected_maxtext : expected_hf)(model.mappings(), nominal_dtype(model)),
          std::move(sifted.left_out),
          std::move(sifted.notes)};
}

}  // namespace tensorferry
