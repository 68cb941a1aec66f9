// A language model's forward pass, composed from its recipe, and run one block at a time.
#pragma once
#include "forward/builder.h"

namespace tensorferry {

// One step from the tokens to the last layer's output.
struct Stage {
  std::optional<std::int64_t> layer;  // nothing for the embedding
  std::string name;                   // embedding, attention, mlp or experts
  std::vector<std::string> tensors;
  bool ends_layer = true;
};

// What a network must leave room for.
struct Workload {
  std::int64_t rows = 0;  // that go through it together
  std::int64_t cached_tokens =
      0;  // tokens of a sequence that goes on; its weights are then kept, as they fit
};

class Network {
 public:
  // `flat` is the flat form, and matches `model`. Reads nothing. Throws Error if the recipe cannot compute
  // it.
  Network(const BoundRecipe& model, const Tree& flat);

  // Call once, before the first pass. Throws Error if `memory` is too little.
  void prepare(const Workload& workload, std::int64_t memory, const Resources& resources);

  [[nodiscard]] std::int64_t width() const { return embedding_->inputs; }
  [[nodiscard]] std::int64_t layers() const { return std::ssize(stages_) / 2; }
  [[nodiscard]] std::int64_t vocabulary() const { return head_->outputs; }
  [[nodiscard]] const std::vector<Stage>& stages() const { return stages_; }
  [[nodiscard]] const std::vector<std::string>& head_tensors() const { return head_tensors_; }
  [[nodiscard]] const std::map<std::string, Tensor>& tensors() const { return tensors_; }
  [[nodiscard]] bool routes() const;
  // The sizes of its sliding windows and chunks.
  [[nodiscard]] const std::set<std::int64_t>& windows() const { return windows_; }
  // What a pass reads, apart from experts and embedding rows.
  [[nodiscard]] std::int64_t bytes() const { return weights_.matrix_bytes(); }

  // Throws Error if one is not in the vocabulary.
  void require_ids(std::span<const std::int64_t> ids) const;
  // Runs a stage. The first makes `x` from `ids`.
  void advance(std::size_t stage, std::span<const std::int64_t> ids, Rows& x, Pass& pass);
  // What the head reads, from the last stage's output.
  [[nodiscard]] Rows finish(const Rows& x, Pass& pass) const { return pass.normed(x, last_norm_); }
  // Of the tokens [first, last) of the vocabulary. `first` is a multiple of kPanelWidth.
  [[nodiscard]] Rows logits(const Rows& finished, std::int64_t first, std::int64_t last, Pass& pass) const;

 private:
  struct Residual {
    Norm before;
    std::unique_ptr<Block> block;
    Norm after;
    const SmallWeight* scale = nullptr;
  };

  void add_layer(Builder& builder, std::int64_t layer);
  [[nodiscard]] Rows embed(std::span<const std::int64_t> ids, Pass& pass) const;

  Resources resources_;
  std::map<std::string, Tensor> tensors_;
  std::vector<Stage> stages_;
  std::vector<Residual> residuals_;  // of each stage but the first
  std::vector<std::string> head_tensors_;
  std::set<std::int64_t> windows_;
  Leaf table_;
  std::optional<Matrix> untied_;
  Matrix* embedding_ = nullptr;  // the table, transposed
  const Matrix* head_ = nullptr;
  Norm last_norm_;
  float logit_scale_ = 1;
  float logit_cap_ = 0;
  std::int64_t cached_tokens_ = 0;
  // Last, so that its fetches end before the matrices that they read are gone.
  Weights weights_;
};

}  // namespace tensorferry
