// Finds how one file of a model names others: a config names code, and code names modules and vocabularies.
#pragma once
#include <string>
#include <string_view>
#include <vector>

namespace tensorferry {

// Returns whether `name` names a config or a Python file.
[[nodiscard]] bool may_name_files(std::string_view name);

// Returns whether a config could name a file called `name`.
[[nodiscard]] bool may_be_named_by_config(std::string_view name);

// Returns the files that transformers loads from the same folder because the file `name` has the content
// `text`. They need not exist. A config that cannot be parsed names none.
[[nodiscard]] std::vector<std::string> files_named_by(std::string_view name, std::string_view text);

}  // namespace tensorferry
