// The parsed command line.
#pragma once
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "format/checkpoint.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry {
class Cluster;
}

namespace tensorferry::cli {

// Turns text into tokens and back.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;
  // Reads the tokenizer from the model's `files`. It must be called before encode() and decode().
  virtual void load(const Location& checkpoint, const ModelFiles& files) = 0;
  [[nodiscard]] virtual std::vector<std::int64_t> encode(const std::string& text) const = 0;
  [[nodiscard]] virtual std::string decode(const std::vector<std::int64_t>& ids) const = 0;
};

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
  std::string ray;                   // the address of a Ray cluster
  std::shared_ptr<Cluster> cluster;  // the cluster at `ray`; only the Python package can supply it
  CheckOptions check;
  DiffOptions diff;
  VerifyOptions verify;
  GenerateOptions generate;
  std::optional<std::string> prompt;
  bool chat = false;                     // the tokenizer puts the prompt into the model's chat template
  std::shared_ptr<Tokenizer> tokenizer;  // encodes the prompt; only the Python package can supply it
};

// Returns nullopt after printing the help or the version. Throws Error for an invalid command line.
[[nodiscard]] std::optional<Arguments> parse_arguments(const std::vector<std::string>& words);

}  // namespace tensorferry::cli
