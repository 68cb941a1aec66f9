// Completes an export with the rest of the model: the towers, prediction layers and unused weights that its
// checkpoint does not hold (rest.h). They come from the original, which is the Hugging Face model that
// --config names, or else the one in the checkpoint's record, if that is on this machine.
#pragma once
#include "weights/export.h"
#include "weights/rest.h"

namespace tensorferry {

class Original {
 public:
  // `source` has MaxText's names or a library's. Throws Error if --config names a model with a rest that
  // does not belong to it.
  Original(const Checkpoint& source, const ResolvedModel& resolved, const ConvertOptions& options);

  // Returns how the source is to be loaded for complete().
  [[nodiscard]] LoadOptions adjusted(LoadOptions options) const;

  // Adds the rest to `out`, the export of `weights`, or says there how to get it. Throws Error if the export
  // would lack what its config describes, or what --config was meant to supply.
  // Returns the names that have the original's values.
  std::set<Path> complete(const ModelWeights& weights, Converted& out) const;

 private:
  struct Found {
    std::shared_ptr<const Checkpoint> checkpoint;
    std::shared_ptr<const ModelWeights> weights;
    RestOfModel rest;
    std::set<std::string> held;          // the parts of `rest` that the source holds, and so keeps
    std::set<std::string> false_copies;  // the tensors that should repeat another one, and do not
  };

  [[nodiscard]] std::optional<Found> with_rest(Checkpoint candidate, const ResolvedModel& resolved) const;
  [[nodiscard]] std::set<std::string> parts_held(const Found& found) const;
  // Returns why `found` cannot be the original of a checkpoint with that record, or an empty text.
  [[nodiscard]] std::string objection_to(const Found& found, const ConversionRecord& record,
                                         const ResolvedModel& resolved) const;
  // An empty `record` is replaced by that of the checkpoint in `folder`.
  void try_named(const Location& folder, ConversionRecord& record, const ResolvedModel& resolved);
  void try_recorded(const ConversionRecord& record, const ResolvedModel& resolved);
  void note_unchecked(const Found& found, const std::string& name);
  std::set<Path> take_rest(const ModelWeights& weights, Converted& out) const;
  void require_tower_of_class(const ModelWeights& weights, Converted& out) const;
  void say_how_to_get_rest(const ModelWeights& weights, Converted& out) const;

  const ConvertOptions& options_;
  bool holds_tower_ = false;
  bool is_untrained_ = false;  // a conversion wrote the source
  bool tower_fits_ = false;    // the source has MaxText's names, and the tower that its config describes
  std::set<std::string> held_paths_;  // of a source with MaxText's names
  bool can_complete_ = false;         // the right original would be used
  std::optional<Found> found_;
  std::optional<Error> unreadable_;  // why the weights that --config names cannot be used
  Findings findings_;
};

}  // namespace tensorferry
