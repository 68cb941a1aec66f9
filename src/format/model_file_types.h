// The names under which the stock tools load a model's files, and how to recognize the content of each.
#pragma once
#include <string_view>

namespace tensorferry {

// Returns whether transformers, tokenizers, mistral-common or PEFT looks for `name` in a model's folder.
[[nodiscard]] bool is_loaded_by_name(std::string_view name);

// Returns whether `name` names a licence, a notice or a usage policy.
[[nodiscard]] bool is_licence(std::string_view name);

// Returns whether a file that starts with `sample` has the structure that `name` calls for. It is false for
// the types that nothing tells from other text, such as licences and code.
[[nodiscard]] bool parses_as(std::string_view name, std::string_view sample);

}  // namespace tensorferry
