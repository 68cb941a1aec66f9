// Opens a checkpoint of any format as a tree of lazy tensors. Only metadata is read.
//
// This folder sits above the formats: it looks at a path's files, and hands over to the Orbax, the
// safetensors or the TensorStore reader. If none applies, its Error says what the path holds instead.
#pragma once
#include "format/checkpoint.h"
#include "store/any/locate.h"

namespace tensorferry {

// `where` is a run folder, a step, an item, a model folder or one file.
[[nodiscard]] Checkpoint open_checkpoint(const Location& where, const Selection& selection = {});
[[nodiscard]] inline Checkpoint open_checkpoint(const std::string& url, const Selection& selection = {}) {
  return open_checkpoint(locate(url), selection);
}

// Works like open_checkpoint(), but also opens an Orbax checkpoint that lacks its commit marker. It is for a
// caller that reads all of the data.
[[nodiscard]] Checkpoint open_to_check(const Location& where, const Selection& selection);

// Works like open_checkpoint(), but does not list a great many data files in a bucket. One that is absent or
// truncated is then found only when it is read.
[[nodiscard]] Checkpoint open_to_restore(const Location& where, const Selection& selection);

// Returns whether `where` is a file, or a folder of safetensors files.
[[nodiscard]] bool holds_safetensors(const Location& where);

}  // namespace tensorferry
