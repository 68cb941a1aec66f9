// Compares a model with the one whose export it is to complete (original.h). Each function returns the first
// difference as a phrase, or an empty text.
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

// Checks a vision tower that the recipe has no rules for. It must have as many blocks as its config states,
// and they must be alike.
[[nodiscard]] std::string misfit_of_tower(const ModelWeights& theirs, const RestOfModel& rest);

}  // namespace tensorferry
