// What a model expects of a checkpoint. No tensor data is read.
#pragma once
#include <string>
#include <vector>

#include "format/checkpoint.h"
#include "recipe/layers.h"
#include "tensorferry/convert.h"

namespace tensorferry {

struct Expectation {
  std::string family;
  LayerPlan plan;
  bool is_maxtext = false;  // which of the two namings the checkpoint has
  // The weights that the model has a place for. With MaxText's names they are unwrapped, and their layers are
  // as stored. With Hugging Face's, packed weights are widened and their scales are gone.
  Tree found;
  // Tensors of zeros(): in the flat form, or in the spelling of Hugging Face names that `found` has.
  Tree expected;
  std::vector<LeftOut> left_out;
  std::vector<std::string> notes;
};

// The config is the first of: `options.config`, that of the name `options.model`, the checkpoint's own.
// Throws Error if there is none, or if the model's recipe refuses the config or the checkpoint.
[[nodiscard]] Expectation expect(const Checkpoint& checkpoint, const ModelOptions& options);

}  // namespace tensorferry
