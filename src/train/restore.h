// The order in which a training job looks for its state.
#pragma once
#include "train/manager.h"

namespace tensorferry {

enum class Origin : std::uint8_t { kRun, kHuggingFace, kWeights, kState, kNothing };

struct Origins {
  Manager* run = nullptr;
  std::string hugging_face;
  std::string weights;
  std::string state;
  bool has_conversion = false;  // the caller can turn the tree at `state` into its own
};

// Opens the checkpoint at `url` in every process, and hands it to `attempt`. If its step is retired
// meanwhile, that is an Error that says so, unless `url` is a run, no step is selected, and it `follows` the
// run to the newer step.
void restore_checkpoint(const std::string& url, const Selection& selection, bool follows, ProcessGroup& group,
                        const RestoreFunction& attempt);

// Returns the notes of `checkpoint`, with one that names the items of its step which a restore leaves behind.
[[nodiscard]] std::vector<std::string> restore_notes(const Checkpoint& checkpoint);

// Restores from the first that is given, or of a run that has a step, and returns which that was. A source
// that is given and cannot be used is an Error, never a reason to try the next.
Origin load_first(const Origins& origins, ProcessGroup& group,
                  const std::function<void(const Checkpoint&, Origin)>& attempt,
                  std::vector<std::string>& notes);

}  // namespace tensorferry
