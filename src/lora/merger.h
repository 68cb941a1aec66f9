// The state of one merge. merge.cc has the common steps, and merge_hf.cc, merge_maxtext.cc and
// merge_library.cc have the steps for each kind of base.
#pragma once
#include "lora/arrays.h"
#include "lora/fingerprint.h"
#include "lora/merge.h"

namespace tensorferry::lora {

class Merger {
 public:
  Merger(Checkpoint& base, Adapter adapter, const ConvertOptions& options);
  Merged run() &&;

 private:
  void find_model();
  // Loads `base` as the model of `resolved_`, which then has the choices that the base shows.
  std::shared_ptr<const ModelWeights> load_base(Checkpoint base, const LoadOptions& options);
  [[nodiscard]] const Mapping* rule_of(const std::string& name) const;
  [[nodiscard]] const Tensor& weight(const std::string& name) const;
  void find_embedding(const Shapes& shapes);
  Changes peft_changes(const Peft& peft, Shapes& shapes);
  Tensors replaced_weights(Changes& changes, const Shapes& shapes);
  void resize_vocabulary(std::int64_t tokens);
  DType result_dtype(const std::string& name, DType stored);
  void choose_kernel_dtype(const FactorMap& factors);
  Change change_of(const std::string& name, const Tensor& tensor, const Factors& factors, DType stored);
  Tensor merged_hf(const std::string& name, const Tensor& tensor, const Factors& factors, DType stored);
  void check_base(const std::function<Tree()>& weights);
  void check_sums(const std::function<Tree()>& weights, const BaseCheck& check);
  void report();
  void take_trained_files();
  void take_run_config();
  void leave_out_unplaced(std::vector<LeftOut> tensors);

  void merge_into_hf();
  void update_copies(const BoundRecipe& model, Tensors& changed) const;
  void respell(const BoundRecipe& model, FactorMap& factors);
  [[nodiscard]] Tree imported_weights(BoundRecipe model) const;

  void merge_into_library(const LibraryTree& stored);
  FactorMap library_factors(bool has_tower);
  void check_library_base(const Tensors& weights);

  void merge_into_maxtext(Unwrapped& stored);
  void require_same_order(const FactorMap& factors, const Tree& whole);
  void record_choices(const BoundRecipe& model);
  FactorMap peft_in_maxtext(Peft& peft, const BoundRecipe& model, Tree& whole);
  Tensor tied_head(FactorMap& factors);
  std::map<const Source*, Tensor> merged_maxtext(const FactorMap& factors);

  Checkpoint& base_;
  Adapter adapter_;
  const ConvertOptions& options_;
  Target to_;
  Merged out_;
  std::optional<DType> dtype_;
  double alpha_;
  std::optional<Quantization> quantization_;
  std::optional<Unwrapped> maxtext_;
  std::optional<LibraryTree> library_;

  std::optional<ResolvedModel> resolved_;
  Value config_, original_config_;
  std::vector<Mapping> mappings_;
  std::unordered_map<std::string, const Mapping*> rules_;  // keyed by plain name and by flat path
  Tensors weights_;                                        // keyed by one of those two
  std::string embedding_ = kEmbedding;
  std::set<std::string> unquantized_;
  bool is_tied_ = false;
  bool unties_ = false;
  DType usual_dtype_ = DType::kFloat32;
  DType kernel_dtype_ = DType::kFloat32;

  std::set<std::string> adapted_kinds_;
  std::int64_t adapted_ = 0;
  std::int64_t replaced_ = 0;
  std::set<std::string_view> result_dtypes_;
};

}  // namespace tensorferry::lora
