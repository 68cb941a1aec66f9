// Restores from a checkpoint that a path names. A run's newest step is chosen as its Manager chooses it.
#pragma once
#include "train/manager.h"

namespace tensorferry {

struct RestoreSource {
  std::string url;
  Selection selection;
  bool wants_optimizer = false;  // the optimizer's item is opened even if one item is selected
  // Allows another step of a run if the newest is damaged or is removed meanwhile. That is safe only if
  // `group` has every process that must read the same step.
  bool may_choose = true;
  bool skips_optimizer = false;  // the optimizer's item is never opened, and so may be lost
};

// Opens the checkpoint in every process of `group`, and hands it to `restore`. Adds to `notes` the steps that
// it passes over.
void restore_checkpoint(const RestoreSource& source, const std::shared_ptr<ProcessGroup>& group,
                        const RestoreFunction& restore, std::vector<std::string>& notes);

// Returns whether `where` is a folder of steps.
[[nodiscard]] bool is_run(const Location& where);

// Returns the notes of `checkpoint`, plus one that names the items of its step which are not restored.
[[nodiscard]] std::vector<std::string> restore_notes(const Checkpoint& checkpoint);

// Returns the names of the folders of `run` that may be its steps, newest first. Where they are plain
// numbers, it takes one listing and does not ask which are finished, so every process of a job may call it.
[[nodiscard]] std::vector<std::string> step_folders(const Location& run);

}  // namespace tensorferry
