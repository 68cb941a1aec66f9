// Takes a model's weights from Hugging Face's names to MaxText's flat form, and back.
#pragma once
#include <algorithm>

#include "core/lists.h"
#include "maxtext/wrapping.h"
#include "ops/convert/translate.h"
#include "weights/resolve.h"

namespace tensorferry {

// How an import's or an export's Error starts if names or shapes differ from the model's.
inline constexpr const char* kMismatchSubject = "its tensors are not those of its config";

// The value of --dtype. Throws Error for one that it does not take.
[[nodiscard]] std::optional<DType> requested_dtype(const std::string& name);

// Reads both, on this thread.
[[nodiscard]] bool same_values(const Tensor& a, const Tensor& b);

// Widens the packed weights of `out.tree`. `quantization` is a config's quantization_config.
void dequantize_weights(const Value& quantization, Converted& out);

// The two functions below leave in `out.tree` the weights that the model has a place for, add to
// `out.left_out` and `out.notes`, and tell the model what they found. They throw Error for what the recipe
// refuses.

// Widens packed weights, and detects how the names are spelled. Returns the recipe's `copies` that were
// there.
Tree sift_hf(Tree tree, ResolvedModel& resolved, Converted& out);
// Takes up the choices that `record` has. The layers stay as they are stored.
void sift_maxtext(Unwrapped unwrapped, const ConversionRecord& record, BoundRecipe& model, Converted& out);

// `out.tree` becomes the flat form. Returns what the way back needs to know.
ConversionRecord import_weights(Tree tree, ResolvedModel& resolved, std::optional<DType> dtype,
                                Converted& out);

// `out.tree` gets Hugging Face's names, and `out.config` a config.json that is true of it.
void export_weights(Unwrapped unwrapped, const ConversionRecord& record, ResolvedModel& resolved,
                    std::optional<DType> dtype, Converted& out);

// Cuts off the rows that a rule's `pad` adds, and lists them.
std::vector<LeftOut> cut_padding(std::span<const Mapping> mappings, Tree& flat);

// The dtype that the expected trees have, for messages.
[[nodiscard]] DType nominal_dtype(const BoundRecipe& model);

// Sets `out.config` to `config` as it is true of weights that are widened and have `dtype`. `came_with` is
// the dtype of the weights that the config was found with. `text` is kept, byte for byte, if nothing changes.
void restate_config(const std::string& text, Value config, DType dtype, std::optional<DType> came_with,
                    Converted& out);

}  // namespace tensorferry
