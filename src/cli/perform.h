// Runs the operation that a command line asks for.
#pragma once
#include <variant>

#include "cli/arguments.h"

namespace tensorferry::cli {

// Returns one command's `options` with the options that all commands share filled in.
template <class Options>
[[nodiscard]] Options completed(Options options, const Arguments& arguments) {
  options.selection = arguments.selection;
  options.model = arguments.model;
  options.resources = arguments.resources;
  return options;
}

struct Generation : GenerateReport {
  std::optional<std::string> text;  // the decoded new tokens, if the prompt was text
};

struct RecipeText {
  std::string name;
  std::string text;
};

using Report = std::variant<ConvertReport, InspectReport, CheckReport, DiffReport, VerifyReport, Generation,
                            StepsReport, std::vector<RecipeInfo>, RecipeText>;

// Runs any command except `completions`.
[[nodiscard]] Report perform(const Arguments& arguments);

[[nodiscard]] std::string json_of(const Report& report);

}  // namespace tensorferry::cli
