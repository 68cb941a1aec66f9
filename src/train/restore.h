// Restores from a checkpoint that a path names. A run's newest step is chosen as its Manager chooses it.
#pragma once
#include "train/manager.h"

namespace tensorferry {

struct RestoreSource {
  // Says when the optimizer's folder in a step is opened too. A folder that is not opened need not exist.
  enum class Optimizer : std::uint8_t { kNever, kWithWholeStep, kAlways };

  std::string url;
  Selection selection;
  Optimizer optimizer = Optimizer::kWithWholeStep;
  // Allows another step of a run if the newest is damaged or is removed meanwhile. That is safe only if
  // `group` has every process that must read the same step.
  bool may_choose = true;
};

// Opens the checkpoint in every process of `group`, and hands it to `restore`. Adds to `notes` the steps that
// it passes over.
void restore_checkpoint(const RestoreSource& source, const std::shared_ptr<ProcessGroup>& group,
                        const RestoreFunction& restore, std::vector<std::string>& notes);

// Opens the weights of the same step of a run, or the same commit of the Hub, in every process of `group`.
[[nodiscard]] Checkpoint open_in_all(const std::string& url, ProcessGroup& group);

// Returns whether `where` is a folder of steps.
[[nodiscard]] bool is_run(const Location& where);

// Returns the notes of `checkpoint`, plus one that names the items of its step which are not restored.
[[nodiscard]] std::vector<std::string> restore_notes(const Checkpoint& checkpoint);

// Returns the names of the folders of `run` that may be its steps, newest first. Where they are plain
// numbers, it takes one listing and does not ask which are finished, so every process of a job may call it.
[[nodiscard]] std::vector<std::string> step_folders(const Location& run);

}  // namespace tensorferry
