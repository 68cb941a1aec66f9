#include "forward/indexer.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "forward/activation.h"
#include "kernel/product.h"

namespace tensorferry {
namespace {

// Both transformers and MaxText fix the epsilon of the keys' layer norm.
constexpr float kKeyEpsilon = 1e-6F;

// Flags the `count` best scores, the earliest of equal ones first. A NaN flags all, and so is not hidden.
std::vector<bool> best_of(const std::vector<float>& scores, std::int64_t count) {
  std::vector<bool> flags(scores.size(), true);
  if (std::ranges::any_of(scores, [](float score) { return std::isnan(score); })) return flags;
  std::vector<std::int64_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::nth_element(order, order.begin() + count, [&](std::int64_t a, std::int64_t b) {
    return scores[a] != scores[b] ? scores[a] > scores[b] : a < b;
  });
  for (const std::int64_t token : std::span(order).subspan(count)) flags[token] = false;
  return flags;
}

}  // namespace

Indexer::Indexer(Builder& builder, const std::string& module, std::int64_t width, std::int64_t rank,
                 std::int64_t rotated)
    : chosen_(builder.count("indexed_tokens")),
      query_(builder.matrix(module + "/wq_b", rank)),
      key_(builder.matrix(module + "/wk", width)),
      head_weights_(builder.matrix(module + "/weights_proj", width)),
      key_norm_{key_size(), builder.small(module + "/k_norm/scale", key_size()), kKeyEpsilon},
      key_bias_(builder.small(module + "/k_norm/bias", key_size())),
      rotary_(builder, 0, rotated, "indexer_rotary") {
  builder.require_shapes(query_->outputs == head_weights_->outputs * key_size() && rotated <= key_size(),
                         module);
}

Rows Indexer::keys_of(const Rows& x, Pass& pass) const {
  Rows keys = pass.project(x, *key_);
  for (std::int64_t row = 0; row < keys.count; ++row) {
    const std::span<float> key = keys[row];
    const float mean = std::accumulate(key.begin(), key.end(), 0.0F) / static_cast<float>(key.size());
    for (float& value : key) value -= mean;
    normalize(key, key_norm_);
    std::ranges::transform(key, key_bias_->values, key.begin(), std::plus<>());
  }
  rotary_.apply(keys, key_size(), pass);
  return keys;
}

std::vector<std::vector<bool>> Indexer::choose(const Rows& x, const Rows& latent, Pass& pass) const {
  // Rounding can change which tokens are chosen, and a pass with noise does not show how far that moves a
  // row.
  if (pass.leader != nullptr && std::ranges::max(pass.positions) >= chosen_) {
    throw advise(
        invalid(
            "the logits differ, and past {} tokens an indexer keeps rounding from being told from a fault",
            chosen_),
        {}, fmt::format("compare at most {} tokens", chosen_));
  }
  Rows queries = pass.project(latent, *query_);
  rotary_.apply(queries, key_size(), pass);
  const Rows keys = keys_of(x, pass);
  const Rows weights = pass.project(x, *head_weights_);
  std::vector<float>& cache = pass.kv_caches[this].keys;
  const std::int64_t earlier = std::ssize(cache) / key_size();
  cache.insert(cache.end(), keys.values.begin(), keys.values.end());

  std::vector<std::vector<bool>> flags(x.count);
  pass.for_each(x.count, [&](std::int64_t row) {
    const std::int64_t seen = pass.positions[row] + 1;
    if (seen <= chosen_) return flags[row].assign(seen, true);
    // The scores leave out their constant factors, which do not change the order.
    std::vector<float> scores(seen);
    std::vector<float> products(seen);
    for (std::int64_t head = 0; head < weights.width; ++head) {
      dot_each({&cache[(earlier + row + 1 - seen) * key_size()], seen, key_size(), key_size()},
               &queries[row][head * key_size()], products.data());
      for (std::int64_t i = 0; i < seen; ++i) scores[i] += weights[row][head] * relu(products[i]);
    }
    flags[row] = best_of(scores, chosen_);
  });
  return flags;
}

}  // namespace tensorferry
