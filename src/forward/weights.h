// A model's weights, and where each is while it computes: kept in memory, or fed through it.
#pragma once
#include <deque>
#include <optional>

#include "forward/prefetcher.h"

namespace tensorferry {

// A norm's scale and the like. These are small, and always kept.
struct SmallWeight {
  Leaf leaf;
  std::vector<float> values;

  [[nodiscard]] const std::string& name() const { return leaf.path.front().text; }
};

class Weights {
 public:
  // These read nothing. Add the matrices in the order in which a pass uses them.
  [[nodiscard]] const SmallWeight* add_small(const std::string& name, const Tensor& tensor);
  [[nodiscard]] Matrix* add_matrix(const std::string& name, const Tensor& weights, const Tensor& bias);
  // Announces matrices that only some tokens use. They are handed to choose() when they are needed.
  void add_routed(std::int64_t bytes) { routed_bytes_ += bytes; }

  // The most inputs or outputs of a matrix, apart from the outputs of `head`.
  [[nodiscard]] std::int64_t widest(const Matrix* head) const;
  [[nodiscard]] std::int64_t matrix_bytes() const { return matrix_bytes_; }

  // Reads the small weights, and shares out `memory`. With `keeps`, as many matrices as fit stay in it.
  void prepare(std::int64_t memory, bool keeps, const Resources& resources);

  // Keeps those of `matrices` for which there is room, and returns the others.
  std::vector<Matrix*> keep(std::span<Matrix* const> matrices);
  // Makes routed matrices ready to be read in this order, until the next call.
  void choose(std::span<Matrix* const> matrices);

  static void read(const Matrix& matrix, std::int64_t first, std::int64_t last, const PanelVisitor& visit);

 private:
  Resources resources_;
  std::deque<SmallWeight> small_;
  std::deque<Matrix> matrices_;
  std::int64_t matrix_bytes_ = 0;
  std::int64_t routed_bytes_ = 0;
  std::optional<Arena> kept_;
  MutableBytes free_;  // of kept_
  std::optional<WeightPrefetcher> prefetcher_;
  std::optional<WeightPrefetcher> routed_feed_;
};

}  // namespace tensorferry
