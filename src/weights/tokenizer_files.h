// Treats a tokenizer's files and its chat templates as one set, since a mixture of two sets is neither.
#pragma once

#include "core/value.h"
#include "format/model_files.h"

namespace tensorferry {

inline constexpr const char* kGenerationConfigFile = "generation_config.json";

[[nodiscard]] bool is_of_tokenizer(const std::string& name);
[[nodiscard]] bool has_tokenizer(const ModelFiles& files);

// Returns only the tokenizer's files and the chat templates.
[[nodiscard]] ModelFiles tokenizer_files(ModelFiles files);

// Returns `own`, and those files of `base` that neither a namesake nor the tokenizer of `own` supersedes.
[[nodiscard]] ModelFiles overlaid(ModelFiles base, ModelFiles own);

// Returns `files` with the tokenizer of the folder or checkpoint that --tokenizer names, if `path` is not
// empty.
[[nodiscard]] ModelFiles with_named_tokenizer(ModelFiles files, const std::string& path);

// Returns the text of a generation_config.json that also stops at the tokenizer's end token, or nullopt if
// the model stops there already, or that token is not known.
[[nodiscard]] std::optional<std::string> stopping_at_end_token(const ModelFiles& files, const Value& config);

}  // namespace tensorferry
