// Lists the steps of a training run.
#pragma once
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tensorferry/options.h"

namespace tensorferry {

struct StepInfo {
  std::int64_t step = 0;
  std::string path;
  bool finished = false;  // it was committed. `check` tells whether it is still intact
  std::vector<std::string> items;
  std::int64_t bytes = 0;       // the size of its files
  std::optional<double> time;   // when it was committed, in seconds since 1970
  std::string metrics = "{}";   // those that Orbax's manager was given, as a JSON object
  std::string metadata = "{}";  // its custom metadata, as a JSON object
};

struct StepsReport {
  std::string path;             // the folder that holds the steps
  std::vector<StepInfo> steps;  // the oldest first
  std::vector<std::string> notes;
};

// Reads no tensor data, and uses only `cancel` of the resources. Throws Error if `run` is no folder, or is
// one checkpoint.
StepsReport steps(const std::string& run, const Resources& resources = {});

std::string to_json(const StepsReport& report);

}  // namespace tensorferry
