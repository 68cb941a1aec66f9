// Finds damage in a checkpoint, or tells why a model will not load it.
#pragma once
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tensorferry/options.h"

namespace tensorferry {

struct CheckOptions {
  // What to check against: a config.json, a model folder, a MaxText model name or another checkpoint. If it
  // is given, check() reads only metadata. Otherwise it reads every byte.
  std::string against;
  std::optional<Layout> layout;  // the model's layout; by default the checkpoint's
  Selection selection;
  ModelOptions model;
  Resources resources;
};

struct Damage {
  std::string name;  // the tensor; empty for a model file, or if the checkpoint cannot even be opened
  std::string problem;
};

struct NonFinite {
  std::string name;
  std::int64_t nan = 0;
  std::int64_t inf = 0;
};

// A tensor that only one side has, or that has two shapes.
struct Misfit {
  std::string name;
  std::optional<std::vector<std::int64_t>> shape;     // its shape in the checkpoint
  std::optional<std::vector<std::int64_t>> expected;  // its shape in the model
};

struct CheckReport {
  bool ok = false;
  std::string path;  // the item, model folder or file that was read
  std::int64_t tensors = 0;
  std::int64_t bytes = 0;  // bytes of tensor data that were read
  std::vector<Damage> damaged;
  std::vector<NonFinite> non_finite;
  std::string diagnosis;  // why it does not fit the model
  std::string fix;        // a command that writes a checkpoint that fits, if there is one
  std::vector<Misfit> missing;
  std::vector<Misfit> surplus;
  std::vector<Misfit> misshapen;
  std::vector<std::string> notes;
};

// Reports damage in the result, not as an exception. Throws Error if the check could not be done.
CheckReport check(const std::string& checkpoint, const CheckOptions& options = {});

std::string to_json(const CheckReport& report);

}  // namespace tensorferry
