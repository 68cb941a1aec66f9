// Opens a checkpoint of any format as a tree of lazy tensors. Only metadata is read.
#pragma once
#include "format/checkpoint.h"
#include "store/any/locate.h"

namespace tensorferry {

// `where` is a run folder, a step, an item, a model folder or one file.
[[nodiscard]] Checkpoint open_checkpoint(const Location& where, const Selection& selection = {});
[[nodiscard]] inline Checkpoint open_checkpoint(const std::string& url, const Selection& selection = {}) {
  return open_checkpoint(locate(url), selection);
}

// Also opens an Orbax checkpoint in a bucket that lacks its commit marker, for a caller that reads all of it.
[[nodiscard]] Checkpoint open_to_check(const Location& where, const Selection& selection);

// Whether `where` is a file, or a folder of safetensors files.
[[nodiscard]] bool holds_safetensors(const Location& where);

}  // namespace tensorferry
