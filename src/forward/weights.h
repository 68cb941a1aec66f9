// Holds a model's weights. Each matrix is either resident in memory or streamed through a prefetcher.
#pragma once
#include <deque>
#include <optional>

#include "forward/prefetcher.h"
#include "forward/rows.h"

namespace tensorferry {

// A small weight, such as a norm's scale. It is always resident.
struct SmallWeight {
  Leaf leaf;
  std::vector<float> values;

  [[nodiscard]] const std::string& name() const { return leaf.path.front().text; }
};

class Weights {
 public:
  // These read no tensor data. Add the matrices in the order in which a pass uses them.
  [[nodiscard]] const SmallWeight* add_small(const std::string& name, const Tensor& tensor);
  [[nodiscard]] Matrix* add_matrix(const std::string& name, const Tensor& weights, const Tensor& bias);
  // Accounts for the matrices of routed experts, which are passed to choose() when a token needs them.
  void add_routed(std::int64_t bytes) { routed_bytes_ += bytes; }

  // Returns the largest input or output dimension of any matrix, ignoring the outputs of `head`.
  [[nodiscard]] std::int64_t widest(const Matrix* head) const;
  [[nodiscard]] std::int64_t matrix_bytes() const { return matrix_bytes_; }

  // Reads the small weights and divides up `memory`. With `keeps`, as many matrices as fit become resident.
  void prepare(std::int64_t memory, bool keeps, const Resources& resources);

  // Makes the `matrices` that fit in memory resident, and returns the others.
  std::vector<Matrix*> keep(std::span<Matrix* const> matrices);
  // Schedules routed matrices to be read in this order. The schedule holds until the next call.
  void choose(std::span<Matrix* const> matrices);

  // Reads the rows `ids` of a float32 table. Throws Error if it has no such row.
  [[nodiscard]] Rows look_up(const Leaf& table, std::span<const std::int64_t> ids) const;

  static void read(const Matrix& matrix, std::int64_t first, std::int64_t last, const PanelVisitor& visit);

 private:
  Resources resources_;
  std::deque<SmallWeight> small_;
  std::deque<Matrix> matrices_;
  std::int64_t matrix_bytes_ = 0;
  std::int64_t routed_bytes_ = 0;
  std::optional<Arena> kept_;
  MutableBytes free_;  // the unused part of kept_
  std::optional<WeightPrefetcher> prefetcher_;
  std::optional<WeightPrefetcher> routed_prefetcher_;
};

}  // namespace tensorferry
