// Treats a tokenizer's files and its chat templates as one set, since a mixture of two sets is neither.
#pragma once

#include "format/model_files.h"

namespace tensorferry {

[[nodiscard]] bool is_of_tokenizer(const std::string& name);
[[nodiscard]] bool has_tokenizer(const ModelFiles& files);

// Returns only the tokenizer's files and the chat templates.
[[nodiscard]] ModelFiles tokenizer_files(ModelFiles files);

// Returns `own`, and those files of `base` that neither a namesake nor the tokenizer of `own` supersedes.
[[nodiscard]] ModelFiles overlaid(ModelFiles base, ModelFiles own);

// Returns `files` with the tokenizer of the folder or checkpoint that --tokenizer names, if `path` is not
// empty.
[[nodiscard]] ModelFiles with_named_tokenizer(ModelFiles files, const std::string& path);

}  // namespace tensorferry
