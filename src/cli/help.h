// Formats the help of the program or of one command, wrapped to page_columns().
#pragma once
#include "cli/flags.h"

namespace tensorferry::cli {

// Returns a usage line, such as "tensorferry diff A B [FLAGS]".
[[nodiscard]] std::string usage_of(const CLI::App& command);

[[nodiscard]] std::string help_of(const CLI::App& command);

}  // namespace tensorferry::cli
