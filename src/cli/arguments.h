// The command line, parsed.
#pragma once
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cli/tokenizer.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry {
class Cluster;
}

namespace tensorferry::cli {

struct Arguments {
  std::string command;
  std::string first;   // the checkpoint, the source, the recipe's name or the shell
  std::string second;  // the destination, or the other checkpoint
  bool json = false;
  bool quiet = false;
  Selection selection;
  ModelOptions model;
  Resources resources;
  InspectOptions inspect;
  ConvertOptions convert;
  std::string ray;                   // an address
  std::shared_ptr<Cluster> cluster;  // at that address; only the Python package can supply it
  CheckOptions check;
  DiffOptions diff;
  VerifyOptions verify;
  GenerateOptions generate;
  std::optional<std::string> prompt;
  std::shared_ptr<Tokenizer> tokenizer;  // for the prompt; only the Python package can supply it
};

// Nothing if help or the version was asked for, and printed. Throws Error for a wrong command line.
[[nodiscard]] std::optional<Arguments> parse_arguments(const std::vector<std::string>& words);

}  // namespace tensorferry::cli
