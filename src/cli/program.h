// The program, from its words to its exit status. The native one and `python -m tensorferry` both run it.
#pragma once
#include <functional>

#include "cli/arguments.h"

namespace tensorferry::cli {

// Sees the parsed command first, to supply what needs Python. It may throw Error.
using Extension = std::function<void(Arguments&)>;

// Takes over the process's signals and standard streams.
[[nodiscard]] int run_program(const std::vector<std::string>& words, const Extension& extend);

}  // namespace tensorferry::cli
