// `convert --average`: replaces the weights of a run's step with their mean over several steps.
#pragma once
#include "core/findings.h"
#include "format/checkpoint.h"

namespace tensorferry {

// The value of --average. Just one of the fields is set.
struct StepList {
  std::vector<std::int64_t> numbers;  // in rising order
  std::int64_t last = 0;              // how many of the newest steps
};

// Throws Error if `text` is malformed, or names a step twice.
[[nodiscard]] StepList parse_step_list(const std::string& text);

// Opens the steps of `run` that `options.average` names, the oldest first, and rewrites that option as the
// list of their numbers. Throws Error if one is absent, unfinished or damaged, or holds an adapter.
[[nodiscard]] std::vector<Checkpoint> open_averaged_steps(const Location& run, ConvertOptions& options);

struct Averaged : Findings {
  std::vector<std::int64_t> steps;
  std::vector<Location> earlier_items;  // the items of all steps but the newest
  std::vector<Detour> detours;
  std::int64_t memory_bytes = 0;  // what the mean takes of the budget, beside the engine
  std::int64_t scratch_bytes = 0;
};

// Makes `newest.tree` the mean, and takes the memory for reading it out of `options.resources`. Throws Error
// if the steps are not of one model. It reads only tensors that cannot be averaged, to see that they are
// equal.
[[nodiscard]] Averaged average_steps(std::vector<Checkpoint> earlier, Checkpoint& newest,
                                     ConvertOptions& options);

}  // namespace tensorferry
