// The state of a forward pass over some tokens, and the operations that blocks are made of.
#pragma once
#include <map>
#include <random>

#include "core/parallel.h"
#include "forward/rows.h"
#include "forward/weights.h"

namespace tensorferry {

// An RMS norm: rms(x) * (scale + offset) over each run of `size` values. A size of 0 is the identity.
struct Norm {
  std::int64_t size = 0;
  const SmallWeight* scale = nullptr;
  float epsilon = 0;
  float offset = 0;
};

// Rounding that a pass simulates with random errors, to estimate its effect on the result. Each number is the
// largest relative error of one value.
struct Noise {
  std::map<std::string, float> weights;  // keyed by the weight's name
  float activations = 0;
  std::int64_t clean_rows = 0;  // how many of the first rows get none of the activations' noise

  [[nodiscard]] bool is_none() const { return weights.empty() && activations == 0; }
};

// The state that a block keeps for earlier tokens.
struct KvCache {
  std::vector<float> keys;
  std::vector<float> values;
};

// A router's decision for one row.
struct Routing {
  std::vector<std::int64_t> experts;  // the chosen experts
  std::vector<float> ranks;           // their selection scores, less the mean of all
  float gap = 0;                      // the margin to a different choice; 0 if float32 cannot tell
};

class Pass {
 public:
  Pass(ThreadPool& pool, std::vector<std::int64_t> positions, Noise noise = {}, const Pass* leader = nullptr)
      : positions(std::move(positions)), leader(leader), pool_(pool), noise_(std::move(noise)) {}

  // Returns the outputs [first, last) of `x` times `matrix`. `first` is a multiple of kPanelWidth.
  [[nodiscard]] Rows project(const Rows& x, const Matrix& matrix, std::int64_t first, std::int64_t last);
  [[nodiscard]] Rows project(const Rows& x, const Matrix& matrix) {
    return project(x, matrix, 0, matrix.outputs);
  }
  [[nodiscard]] Rows normed(Rows x, const Norm& norm);

  // Adds the activations' noise to `values`, which has a row for each token, and the noise of the weight
  // `name` if it produced them.
  void add_noise(std::span<float> values, const std::string& name = {});

  void for_each(std::int64_t count, const std::function<void(std::int64_t)>& body) {
    pool_.for_each(count, body);
  }

  // The position of each row's token in its sequence. A sequence's rows are consecutive, and it starts at 0.
  std::vector<std::int64_t> positions;
  // A pass with noise uses the experts that its leader chose, so that its errors come from rounding alone.
  const Pass* leader;
  std::map<const void*, std::vector<Routing>> routings;  // each router's latest decisions
  // A row's entry is set if a router's choice was so close that rounding could have changed it.
  std::vector<bool> near_ties = std::vector<bool>(positions.size());
  // Each block's cache. It persists between calls if the network's Workload has `cached_tokens`.
  std::map<const void*, KvCache> kv_caches;
  // The caches that several layers use, by the recipe's names. They last at least as long as one call.
  std::map<std::string, KvCache> shared_caches;
  // The tokens of the rows and their embeddings, from which a layer makes an input of its own.
  std::vector<std::int64_t> ids;
  Rows embeddings;

 private:
  void jitter(std::span<float> values, float error);
  [[nodiscard]] float error_of(const std::string& name) const;

  ThreadPool& pool_;
  Noise noise_;
  std::minstd_rand random_;
  std::vector<float> strips_;
};

void normalize(std::span<float> values, const Norm& norm);

}  // namespace tensorferry
