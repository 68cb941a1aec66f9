// Runs a command line and returns its exit status, for both the native program and `python -m tensorferry`.
//
// parse_arguments() (arguments.h) fills Arguments by the definitions in flags.h, which help.cc and
// completion.h also read. perform() (perform.h) calls the library and returns a Report, while progress.h
// shows how far it is. render.h formats the Report, with a Table for lists of tensors, and screen.h prints
// it. An Extension supplies the two parts that need Python: a Tokenizer and a Cluster.
#pragma once
#include <functional>

#include "cli/arguments.h"

namespace tensorferry::cli {

// Is called with the parsed command before it runs, to supply the parts that need Python. It may throw Error.
using Extension = std::function<void(Arguments&)>;

// Takes over the process's signals and standard streams.
[[nodiscard]] int run_program(const std::vector<std::string>& words, const Extension& extend);

}  // namespace tensorferry::cli
