// The rest of a Hugging Face model: its towers, prediction layers and unused weights, which a checkpoint that
// was made from it may never have held. original.h takes them from there for an export.
#pragma once
#include <set>

#include "weights/load.h"

namespace tensorferry {

class RestOfModel {
 public:
  // `stored` is the tree that `weights` were loaded from. Quantized tensors become `dtype`, or bfloat16.
  RestOfModel(Tree stored, const ModelWeights& weights, std::optional<DType> dtype = std::nullopt);

  // Returns the tensors by their part: the shortest start of a name that no weight of the text model has,
  // such as `model.visual`.
  [[nodiscard]] const std::map<std::string, Tree>& parts() const { return parts_; }

  // Returns each part's fingerprint, as a record holds it. It covers every value of the parts that the
  // weights lack, unless `only_samples`.
  [[nodiscard]] std::map<std::string, std::string> fingerprints(bool only_samples,
                                                                const Resources& resources) const;

  // Returns the parts of `recorded`, other than those in `skipped`, that this has not as they were.
  [[nodiscard]] std::vector<std::string> differing_parts(const std::map<std::string, std::string>& recorded,
                                                         const std::set<std::string>& skipped,
                                                         bool only_samples, const Resources& resources) const;

 private:
  std::map<std::string, Tree> parts_;
  std::set<std::string> left_out_;  // the parts that the weights lack
};

// Returns the record by which an export finds `source`, which `weights` were loaded from, and knows it again.
// It is empty if the model has no rest.
[[nodiscard]] ConversionRecord record_as_original(const Checkpoint& source, const ModelWeights& weights,
                                                  bool only_samples, const Resources& resources);

// Works like BoundRecipe::edit_config_for_export(), for an export that lacks no part of the model.
std::vector<std::string> edit_config_of_whole(BoundRecipe& model);

}  // namespace tensorferry
