// The view step of `convert`: chooses what to do with a checkpoint, and returns its tree as it is to be
// stored.
#pragma once
#include "weights/export.h"

namespace tensorferry {

// Uses `to`, `layout`, `dtype`, `params_only`, `multimodal`, `adapter` and `model` of the options. Throws
// Error, which starts with "cannot convert", if a tensor is missing, unexpected or of the wrong shape.
// `adapter` is the one that the options name, if the caller has already opened it or holds it in memory.
[[nodiscard]] Converted translate(Checkpoint source, const ConvertOptions& options,
                                  const Checkpoint* adapter = nullptr);

struct OpenedSource {
  Checkpoint checkpoint;
  std::vector<Checkpoint> earlier_steps;  // those that --average adds to it, the oldest first
};

// Opens the source of a conversion, sets the steps in `options`, and calls base_or_itself().
[[nodiscard]] OpenedSource open_source(const Location& source, ConvertOptions& options);

// If `checkpoint` is a run's adapter which makes sense only as a whole model, this returns the base that it
// records, and names the adapter in `options`.
[[nodiscard]] Checkpoint base_or_itself(Checkpoint checkpoint, ConvertOptions& options);

// Calls translate(), and accounts for the rest of the source's step. `--to orbax` keeps the metadata, and the
// other items too unless the options or the path select one tree. Whatever is dropped is listed in
// `left_out`.
[[nodiscard]] Converted translate_step(Checkpoint source, const ConvertOptions& options,
                                       const Checkpoint* adapter = nullptr);

// Returns whether a conversion carries all the items of a step. Changed weights are no longer those that the
// optimizer's state belongs to.
[[nodiscard]] inline bool keeps_step(const ConvertOptions& options) {
  return options.to == Target::kOrbax && !options.params_only && options.adapter.path.empty() &&
         options.average.empty() && options.vocab_size == 0;
}

}  // namespace tensorferry
