// Records what a conversion knew but its output's tree does not show. The sidecar stores it as the
// provenance.
#pragma once
#include "format/checkpoint.h"
#include "recipe/bound_recipe.h"

namespace tensorferry {

struct ConversionRecord {
  std::string family;
  std::string user_recipe;
  std::map<std::string, std::string> choices;
  bool multimodal = false;
  bool complete = false;       // no weight of the source was left out
  bool had_copies = false;     // the source held the recipe's `copies`
  bool rounded = false;        // the weights may be coarser than the original's, even in the same dtype
  std::optional<DType> dtype;  // the dtype of the weights that config.json came with
  std::map<std::string, DType> odd_dtypes;

  [[nodiscard]] static ConversionRecord read(const Provenance& provenance);
  [[nodiscard]] Provenance write() const;

  // Tells `model` that its tensors have MaxText's names, and how they were made if the record is its
  // family's.
  void apply_to(BoundRecipe& model) const;
};

}  // namespace tensorferry
