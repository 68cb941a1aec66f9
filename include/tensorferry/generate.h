// Decodes greedily in float32, as a check that a checkpoint still produces sensible text.
#pragma once
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "tensorferry/options.h"

namespace tensorferry {

struct GenerateOptions {
  std::vector<std::int64_t> ids;  // the prompt
  std::int64_t max_tokens = 64;
  std::function<void(std::int64_t)> on_token;  // called with each new token as soon as it is chosen
  AdapterOptions adapter;
  Selection selection;
  ModelOptions model;
  // Weights that do not fit the memory are read again for each token, so here the default is a quarter of the
  // memory limit, and only what the model needs of that is used.
  Resources resources;
};

struct GenerateReport {
  std::string path;  // the item or model folder that was run
  std::string family;
  std::vector<std::int64_t> ids;  // the new tokens
  bool stopped = false;           // whether the last token is one of the checkpoint's stop tokens
  double tokens_per_second = 0;   // the rate after the first token
  double seconds = 0;
  std::vector<std::string> notes;
};

// Throws Error if the checkpoint could not be run, or a logit is NaN.
GenerateReport generate(const std::string& checkpoint, const GenerateOptions& options);

std::string to_json(const GenerateReport& report);

}  // namespace tensorferry
