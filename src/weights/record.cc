#include "weights/record.h"

namespace tensorferry {
namespace {

constexpr std::string_view kChoice = "choice.";
constexpr std::string_view kOddDType = "dtype.";
constexpr std::string_view kOriginalSums = "original.";

}  // namespace

ConversionRecord ConversionRecord::read(const Provenance& provenance) {
  ConversionRecord record;
  for (const auto& [key, value] : provenance) {
    const std::optional<DType> dtype = find_dtype(value);
    const bool is_float = dtype && is_wide_float(*dtype);
    if (key == "family") record.family = value;
    if (key == "recipe") record.user_recipe = value;
    if (key == "origin") record.origin = value;
    if (key == "original") record.original = value;
    if (key.starts_with(kOriginalSums)) record.original_sums[key.substr(kOriginalSums.size())] = value;
    if (key == "multimodal") record.multimodal = true;
    if (key == "complete") record.complete = true;
    if (key == "had_copies") record.had_copies = true;
    if (key == "rounded") record.rounded = true;
    if (key == "trained_tokenizer") record.has_trained_tokenizer = true;
    if (key == "run.flags") record.run_flags = value;
    if (key == "run.inexact") record.run_inexact = value;
    if (key == "run.changed") record.run_changed = true;
    if (key == "dtype" && is_float) record.dtype = dtype;
    if (key.starts_with(kChoice)) record.choices[key.substr(kChoice.size())] = value;
    if (key.starts_with(kOddDType) && dtype) record.odd_dtypes[key.substr(kOddDType.size())] = *dtype;
  }
  return record;
}

Provenance ConversionRecord::write() const {
  Provenance provenance;
  if (!family.empty()) provenance["family"] = family;
  if (!user_recipe.empty()) provenance["recipe"] = user_recipe;
  if (!origin.empty()) provenance["origin"] = origin;
  if (!original.empty()) provenance["original"] = original;
  for (const auto& [part, sums] : original_sums) provenance[std::string(kOriginalSums) + part] = sums;
  if (multimodal) provenance["multimodal"] = "true";
  if (complete) provenance["complete"] = "true";
  if (had_copies) provenance["had_copies"] = "true";
  if (rounded) provenance["rounded"] = "true";
  if (has_trained_tokenizer) provenance["trained_tokenizer"] = "true";
  if (!run_flags.empty()) provenance["run.flags"] = run_flags;
  if (!run_inexact.empty()) provenance["run.inexact"] = run_inexact;
  if (run_changed) provenance["run.changed"] = "true";
  if (dtype) provenance["dtype"] = name_of(*dtype);
  for (const auto& [name, form] : choices) provenance[std::string(kChoice) + name] = form;
  for (const auto& [name, odd] : odd_dtypes) provenance[std::string(kOddDType) + name] = name_of(odd);
  return provenance;
}

void ConversionRecord::apply_to(BoundRecipe& model) const {
  const bool applies = family == model.recipe().name;
  model.set_maxtext_source(applies, applies && complete);
  if (applies && multimodal) model.set_multimodal(true);
  if (applies) model.choose(choices);
}

}  // namespace tensorferry
