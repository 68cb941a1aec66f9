// The help of the program or of one command, wrapped to the page.
#pragma once
#include "cli/flags.h"

namespace tensorferry::cli {

// "tensorferry diff A B [FLAGS]".
[[nodiscard]] std::string usage_of(const CLI::App& command);

[[nodiscard]] std::string help_of(const CLI::App& command);

}  // namespace tensorferry::cli
