// Merges an adapter into a model, lazily and under the model's own names.
#pragma once
#include "lora/adapter.h"

namespace tensorferry::lora {

struct Merged : Findings {
  std::optional<std::string> config;  // the text of config.json, if the merge changes it
  std::set<std::string>
      unplaced;  // those of `left_out` that adapt a part which the base lacks, such as a tower
  // The adapter that the options name. It is opened only once, since a run may meanwhile commit a newer step.
  std::shared_ptr<const Checkpoint> adapter;
};

// Changes `base.tree`. `options.to` is the output's format. Throws Error::Kind::kMismatch if the adapter does
// not fit this model.
Merged merge_adapter(Checkpoint& base, Adapter adapter, const ConvertOptions& options);

// Merges the adapter that `options` name or, if they name none, the factors that `base` holds. `opened` is
// the named adapter, if it is not to be read from its path.
Merged merge_named(Checkpoint& base, const ConvertOptions& options, const Checkpoint* opened = nullptr);

}  // namespace tensorferry::lora
