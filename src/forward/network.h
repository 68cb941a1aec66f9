// A language model's forward pass, composed from its recipe and run one block at a time.
//
// load_network() (loaded_network.h) makes a Network from a checkpoint. The Network uses a Builder (builder.h)
// to construct the Blocks of each layer (blocks.h), which map Rows of activations to Rows. Its Weights
// (weights.h) keep each Matrix in memory or stream it through a WeightPrefetcher. A Pass (pass.h) holds the
// state of one run: the positions, the KV caches and the routing decisions. agreement.h compares logits.
#pragma once
#include "forward/builder.h"

namespace tensorferry {

// One step of the forward pass: the embedding, or one residual block.
struct Stage {
  std::optional<std::int64_t> layer;  // nullopt for the embedding
  std::string name;                   // embedding, attention, mlp, experts or input
  std::vector<std::string> tensors;
  bool ends_layer = true;
};

// The work for which a network must reserve memory.
struct Workload {
  std::int64_t rows = 0;  // the number of tokens in one pass
  std::int64_t cached_tokens =
      0;  // the KV cache's length; if it is not 0, as many weights as fit stay in memory
};

class Network {
 public:
  // `flat` is the flat form, and matches `model`. Reads no tensor data. Throws Error if the recipe has no
  // forward pass for this model.
  Network(const BoundRecipe& model, const Tree& flat);

  // Call this once, before the first pass. Throws Error if `memory` is too small.
  void prepare(const Workload& workload, std::int64_t memory, const Resources& resources);

  [[nodiscard]] std::int64_t width() const { return embedding_->inputs; }
  [[nodiscard]] std::int64_t layers() const { return *stages_.back().layer + 1; }
  [[nodiscard]] std::int64_t vocabulary() const { return head_->outputs; }
  [[nodiscard]] const std::vector<Stage>& stages() const { return stages_; }
  [[nodiscard]] const std::vector<std::string>& head_tensors() const { return head_tensors_; }
  [[nodiscard]] const std::map<std::string, Tensor>& tensors() const { return tensors_; }
  [[nodiscard]] bool routes() const;
  // Returns the sizes of the sliding windows and attention chunks.
  [[nodiscard]] const std::set<std::int64_t>& windows() const { return windows_; }
  // Returns the bytes that one pass reads, excluding routed experts and embedding rows.
  [[nodiscard]] std::int64_t bytes() const { return weights_.matrix_bytes(); }

  // Throws Error if an id is outside the vocabulary.
  void require_ids(std::span<const std::int64_t> ids) const;
  // Runs one stage on `x`. Stage 0 sets `x` to the embeddings of `ids`.
  void advance(std::size_t stage, std::span<const std::int64_t> ids, Rows& x, Pass& pass);
  // Applies the final norm to the last stage's output, which gives the input of logits().
  [[nodiscard]] Rows finish(const Rows& x, Pass& pass) const { return pass.normed(x, last_norm_); }
  // Returns the logits for the tokens [first, last) of the vocabulary. `first` is a multiple of kPanelWidth.
  [[nodiscard]] Rows logits(const Rows& finished, std::int64_t first, std::int64_t last, Pass& pass) const;

 private:
  struct Residual {
    Norm before;
    std::unique_ptr<Block> block;
    Norm after;
    const SmallWeight* scale = nullptr;
    float gain = 1;  // the factor of the block's output
  };

  void add_layer(Builder& builder, std::int64_t layer);
  [[nodiscard]] Rows embed(std::span<const std::int64_t> ids, Pass& pass) const;

  std::map<std::string, Tensor> tensors_;
  std::vector<Stage> stages_;
  std::vector<Residual> residuals_;  // one for each stage after the embedding
  std::vector<std::string> head_tensors_;
  std::set<std::int64_t> windows_;
  Leaf table_;
  std::optional<Matrix> untied_;
  Matrix* embedding_ = nullptr;  // the table, transposed
  const Matrix* head_ = nullptr;
  Norm last_norm_;
  float embedding_gain_ = 1;
  float logit_scale_ = 1;
  float logit_cap_ = 0;
  std::int64_t cached_tokens_ = 0;
  // This is declared last, so that its prefetches end before the matrices that they read are destroyed.
  Weights weights_;
};

}  // namespace tensorferry
