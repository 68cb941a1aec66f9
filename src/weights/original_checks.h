// Compares a model with the one whose export it is to complete (original.h). A function that returns a text
// gives the first difference as a phrase, or an empty text.
#pragma once
#include "weights/rest.h"

namespace tensorferry {

// Returns the field in which two configs describe different towers. If the export `holds_tower` itself, it
// only matters that both configs have one.
[[nodiscard]] std::string differing_tower(const Value& ours, const Value& theirs, bool holds_tower);

// A run may have changed the vocabulary and untied the head. Neither counts, since no tower depends on them.
[[nodiscard]] std::string differing_text_model(const ModelWeights& theirs, BoundRecipe model);

// Checks a prediction layer that the recipe leaves out, and describes as `left_out_layer`, against the
// model's layer that is most like it.
[[nodiscard]] std::string misfit_of_prediction_layer(const ModelWeights& theirs, const RestOfModel& rest);

// Checks the parts that the recipe has no rules for against its `rest`.
[[nodiscard]] std::string misfit_of_rest(const ModelWeights& theirs, const RestOfModel& rest);

// Returns the parts of which the recipe describes no tensor.
[[nodiscard]] std::vector<std::string> undescribed_parts(const ModelWeights& theirs, const RestOfModel& rest);

// Throws Error if `theirs` has tensors of a prediction layer that are too few to be taken for one.
void require_no_stray_prediction(const ModelWeights& theirs);

// Throws Error for a tensor of the original that has a row for each token, if the export has other tokens.
void require_same_vocabulary(const Leaf& taken, const ModelWeights& theirs, const ModelWeights& weights);

}  // namespace tensorferry
