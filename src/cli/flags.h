// Defines the commands and their flags once, for parsing, help and completion.
#pragma once
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <memory>

#include "cli/arguments.h"

namespace tensorferry::cli {

// Returns a parser that fills `arguments`, and throws Error for a value of the wrong kind. An option's type
// name describes its value: `a|b` lists the choices, and completion.cc knows which type names mean a path.
[[nodiscard]] std::unique_ptr<CLI::App> define_program(Arguments& arguments);

// Returns a usage line, such as "tensorferry diff A B [FLAGS]".
[[nodiscard]] std::string usage_of(const CLI::App& command);

// Returns the help of the program or of one command, wrapped to page_columns().
[[nodiscard]] std::string help_of(const CLI::App& command);

}  // namespace tensorferry::cli
