// Runs the operation that a command line asks for.
#pragma once
#include <variant>

#include "cli/arguments.h"

namespace tensorferry::cli {

using Report = std::variant<ConvertReport, InspectReport, CheckReport, DiffReport>;

// For every command but `recipes`.
[[nodiscard]] Report perform(const Arguments& arguments);

[[nodiscard]] std::string recipes_json(const std::string& name);

}  // namespace tensorferry::cli
