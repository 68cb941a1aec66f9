// Keeps the size of a model's vocabulary in step with its embedding, its head and its tokenizer.
#pragma once
#include "weights/export.h"

namespace tensorferry {

// Grows or cuts every weight of `source` that has an entry for each token to `options.vocab_size` entries,
// under the source's own names. `config` is the text of an edited config.json or nullopt, and becomes that of
// the resized model. Unless it is a dry run, this reads the weights that grow, to take their mean.
[[nodiscard]] Findings resize_vocabulary(Checkpoint& source, std::optional<std::string>& config,
                                         const ConvertOptions& options);

// Throws Error if the tokenizer of `model` has tokens past the vocabulary of its config. Returns a warning in
// its place if they are only added tokens, and the model came that way.
[[nodiscard]] std::vector<std::string> check_tokenizer(const Converted& model, const ConvertOptions& options);

}  // namespace tensorferry
