// Records what a conversion or a training run knew but its tree does not show. The sidecar stores it as the
// provenance.
#pragma once
#include "format/checkpoint.h"
#include "recipe/bound_recipe.h"

namespace tensorferry {

struct ConversionRecord {
  std::string family;
  std::string user_recipe;
  std::string origin;  // the Hugging Face model whose weights these are, or that is an adapter's base
  Forms choices;
  bool multimodal = false;
  bool complete = false;       // no weight of the source was left out
  bool had_copies = false;     // the source held the recipe's `copies`
  bool rounded = false;        // the weights may be coarser than the original's, even in the same dtype
  std::optional<DType> dtype;  // the dtype of the weights that config.json came with
  std::map<std::string, DType> odd_dtypes;
  bool has_trained_tokenizer =
      false;  // its tokenizer is the one that training used, and no base's replaces it

  // The model that holds the tensors which these weights may lack, such as a tower. See original.h.
  std::string original;
  std::map<std::string, std::string> original_sums;  // by the start of the names that each covers

  // The launcher records these, and python/tensorferry/maxtext/_record.py says how.
  std::string run_flags;     // MaxText's flags that decide the model, as JSON. config.json follows them
  std::string run_inexact;   // those of them that config.json cannot express, as a JSON list of key=value
  bool run_changed = false;  // the config is not that of the model which the run started from

  [[nodiscard]] static ConversionRecord read(const Provenance& provenance);
  [[nodiscard]] Provenance write() const;

  // Tells `model` that its tensors have MaxText's names, and how they were made if the record is its
  // family's.
  void apply_to(BoundRecipe& model) const;
};

}  // namespace tensorferry
