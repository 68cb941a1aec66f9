// The command line, parsed.
#pragma once
#include <optional>
#include <string>
#include <vector>

#include "tensorferry/tensorferry.h"

namespace tensorferry::cli {

struct Arguments {
  std::string command;
  std::string first;   // the checkpoint, the source, or the recipe's name
  std::string second;  // the destination, or the other checkpoint
  bool json = false;
  bool quiet = false;
  Selection selection;
  ModelOptions model;
  Resources resources;
  InspectOptions inspect;
  ConvertOptions convert;
  CheckOptions check;
  DiffOptions diff;
};

// Nothing if help or the version was asked for, and printed. Throws Error for a wrong command line.
[[nodiscard]] std::optional<Arguments> parse_arguments(const std::vector<std::string>& words);

}  // namespace tensorferry::cli
