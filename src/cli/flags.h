// The one definition of the commands and their flags, from which parsing, help and completion follow.
#pragma once
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <memory>

#include "cli/arguments.h"

namespace tensorferry::cli {

// Parsing with it fills `arguments`, and throws Error for a value of the wrong kind. An option's type name
// stands for its value: `a|b` lists the choices, and completion.cc knows which names are those of paths.
[[nodiscard]] std::unique_ptr<CLI::App> define_program(Arguments& arguments);

}  // namespace tensorferry::cli
