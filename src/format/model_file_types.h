// The names under which the stock tools load a model's files, how to recognize the content of each, and how
// one names others: a config names code, and code names modules and vocabularies.
#pragma once
#include <string>
#include <string_view>
#include <vector>

namespace tensorferry {

// Returns whether transformers, PEFT or a tokenizer library looks for `name` in a model's folder.
[[nodiscard]] bool is_loaded_by_name(std::string_view name);

// Returns whether `name` names a licence, a notice or a usage policy.
[[nodiscard]] bool is_licence(std::string_view name);

// Returns whether a file that starts with `sample` has the structure that `name` calls for. It is false for
// the types that nothing tells from other text, such as licences and code.
[[nodiscard]] bool parses_as(std::string_view name, std::string_view sample);

// Returns whether `name` names a config or a Python file.
[[nodiscard]] bool may_name_files(std::string_view name);

// Returns whether a config could name a file called `name`.
[[nodiscard]] bool may_be_named_by_config(std::string_view name);

// Returns the files that transformers loads from the same folder because the file `name` has the content
// `text`. They need not exist. A config that cannot be parsed names none.
[[nodiscard]] std::vector<std::string> files_named_by(std::string_view name, std::string_view text);

}  // namespace tensorferry
