// Completes an export with what its checkpoint never held (rest.h), from the model that it was made from.
// That is the one which --config names, or else the one in the record, if it is on this machine.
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

  // Adds the rest to `out`, the export of `weights`, or says there how to get it.
  void complete(const ModelWeights& weights, Converted& out) const;

 private:
  struct Found {
    std::shared_ptr<const Checkpoint> checkpoint;
    std::shared_ptr<const ModelWeights> weights;
    RestOfModel rest;
    std::set<std::string> held;          // the parts that the source has itself
    std::set<std::string> false_copies;  // the tensors that should repeat another one, and do not
  };

  [[nodiscard]] std::optional<Found> with_rest(Checkpoint candidate, const ResolvedModel& resolved) const;
  [[nodiscard]] std::set<std::string> parts_held(const Found& found) const;
  // Returns why `found` cannot be the original of a checkpoint with that record, or an empty text.
  [[nodiscard]] std::string objection_to(const Found& found, const ConversionRecord& record,
                                         const ResolvedModel& resolved) const;
  void try_named(Checkpoint named, const ConversionRecord& record, const ResolvedModel& resolved);
  void try_recorded(const ConversionRecord& record, const ResolvedModel& resolved);
  void take_rest(const ModelWeights& weights, Converted& out) const;
  void say_how_to_get_rest(const ModelWeights& weights, Converted& out) const;

  const ConvertOptions& options_;
  bool holds_tower_ = false;
  bool is_untrained_ = false;  // a conversion wrote the source
  bool tower_fits_ = false;    // the source has MaxText's names, and the tower that its config describes
  std::set<std::string> held_paths_;  // of a source with MaxText's names
  bool can_complete_ = false;         // the right original would be used
  std::optional<Found> found_;
  Findings findings_;
};

}  // namespace tensorferry
