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

struct Generation : GenerateReport {
  std::optional<std::string> text;  // what the new tokens spell, after a prompt
};

struct RecipeText {
  std::string name;
  std::string text;
};

using Report = std::variant<ConvertReport, InspectReport, CheckReport, DiffReport, VerifyReport, Generation,
                            std::vector<RecipeInfo>, RecipeText>;

// For every command but `completions`.
[[nodiscard]] Report perform(const Arguments& arguments);

[[nodiscard]] std::string json_of(const Report& report);

}  // namespace tensorferry::cli
