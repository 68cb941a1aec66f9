// One trip of some tokens through a model, and the steps that every block is made of.
#pragma once
#include <map>
#include <random>

#include "core/thread_pool.h"
#include "forward/rows.h"
#include "forward/weights.h"

namespace tensorferry {

// rms(x) * (scale + offset) over each run of `size` values. With a size of 0 it does nothing.
struct Norm {
  std::int64_t size = 0;
  const SmallWeight* scale = nullptr;
  float epsilon = 0;
  float offset = 0;
};

// Rounding that a pass imitates with random errors, to learn how far it would move the result. Each number
// is the largest relative error of one value.
struct Noise {
  std::map<std::string, float> weights;  // by name
  float activations = 0;

  [[nodiscard]] bool is_none() const { return weights.empty() && activations == 0; }
};

// What a block remembers of earlier tokens.
struct KvCache {
  std::vector<float> keys;
  std::vector<float> values;
};

// What a router made of one row.
struct Routing {
  std::vector<std::int64_t> experts;  // those that it chose
  std::vector<float> ranks;           // by which it chose them, as shares of the spread of all ranks
  float gap = 0;                      // to another choice, likewise
};

class Pass {
 public:
  Pass(ThreadPool& pool, std::vector<std::int64_t> positions, Noise noise = {}, const Pass* leader = nullptr)
      : positions(std::move(positions)), leader(leader), pool_(pool), noise_(std::move(noise)) {}

  // The outputs [first, last) of `x` times `matrix`. `first` starts a panel.
  [[nodiscard]] Rows project(const Rows& x, const Matrix& matrix, std::int64_t first, std::int64_t last);
  [[nodiscard]] Rows project(const Rows& x, const Matrix& matrix) {
    return project(x, matrix, 0, matrix.outputs);
  }
  [[nodiscard]] Rows normed(Rows x, const Norm& norm);

  // Adds the noise of the activations, and of the weight `name` if one made these values.
  void disturb(std::span<float> values, const std::string& name = {});

  void for_each(std::int64_t count, const std::function<void(std::int64_t)>& body) {
    pool_.for_each(count, body);
  }

  // The place of each row's token in its sequence. A sequence's rows follow each other, and one starts at 0.
  std::vector<std::int64_t> positions;
  // A pass with noise takes the experts that its leader took, so that its errors stay those of rounding.
  const Pass* leader;
  std::map<const void*, std::vector<Routing>> routings;  // by router, of the last trip
  // Set for a row when a router came so near to another choice that rounding could have made it.
  std::vector<bool> near_ties = std::vector<bool>(positions.size());
  // By block. They last from one trip to the next where the network's workload is a sequence that goes on.
  std::map<const void*, KvCache> kv_caches;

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
