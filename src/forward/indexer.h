// The indexer of sparse attention, which chooses the earlier tokens that a token attends to.
#pragma once
#include "forward/rotary.h"

namespace tensorferry {

class Indexer {
 public:
  // Its queries come from a latent of `rank` values, and the first `rotated` values of its heads turn.
  Indexer(Builder& builder, const std::string& module, std::int64_t width, std::int64_t rank,
          std::int64_t rotated);

  // Adds the keys of `x` to the pass's cache. Returns, for each row, a flag for each token of its sequence up
  // to itself, which is set if the row attends to that token.
  [[nodiscard]] std::vector<std::vector<bool>> choose(const Rows& x, const Rows& latent, Pass& pass) const;

  [[nodiscard]] std::int64_t key_size() const { return key_->outputs; }

 private:
  [[nodiscard]] Rows keys_of(const Rows& x, Pass& pass) const;

  std::int64_t chosen_;
  const Matrix* query_;
  const Matrix* key_;
  const Matrix* head_weights_;
  Norm key_norm_;
  const SmallWeight* key_bias_;
  Rotary rotary_;
};

}  // namespace tensorferry
