// Runs the operation that a command line asks for.
#pragma once
#include <variant>

#include "cli/arguments.h"

namespace tensorferry::cli {

// One command's options, with those that all commands share.
template <class Options>
[[nodiscard]] Options completed(Options options, const Arguments& arguments) {
  options.selection = arguments.selection;
  options.model = arguments.model;
  options.resources = arguments.resources;
  return options;
}

using Report =
    std::variant<ConvertReport, InspectReport, CheckReport, DiffReport, VerifyReport, GenerateReport>;

// For every command but `recipes`.
[[nodiscard]] Report perform(const Arguments& arguments);

[[nodiscard]] std::string recipes_json(const std::string& name);

}  // namespace tensorferry::cli
