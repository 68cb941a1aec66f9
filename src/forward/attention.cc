// Softmax attention, in its grouped-query and multi-head latent (MLA) forms.
#include <algorithm>

#include "forward/activation.h"
#include "forward/blocks.h"
#include "forward/indexer.h"
#include "forward/rotary.h"
#include "kernel/product.h"

namespace tensorferry {
namespace {

// Returns the values [start, stop) of each head of `head_size` values.
Rows part_of_heads(const Rows& x, std::int64_t head_size, std::int64_t start, std::int64_t stop) {
  Rows part{x.count, x.width / head_size * (stop - start)};
  for (std::int64_t head = 0; head < std::ssize(x.values) / head_size; ++head)
    std::copy_n(&x.values[head * head_size + start], stop - start, &part.values[head * (stop - start)]);
  return part;
}

class Attention : public Block {
 public:
  [[nodiscard]] std::int64_t cache_size(std::int64_t tokens) const override {
    return tokens * key_heads_ * (key_size_ + value_size_);
  }
  [[nodiscard]] bool shares_cache() const final { return !shared_cache_.empty(); }

 protected:
  explicit Attention(Builder& builder)
      : shared_cache_(builder.text("shared_cache")),
        scale_(static_cast<float>(builder.number("score_scale", 1))),
        cap_(static_cast<float>(builder.number("score_cap"))),
        window_(builder.count("window")),
        chunk_(builder.count("chunk")) {}

  // `keys` and `values` have no rows if an earlier layer has filled the cache. `chosen` is an indexer's
  // choice.
  [[nodiscard]] Rows attend(const Rows& queries, const Rows& keys, const Rows& values, Pass& pass,
                            const std::vector<std::vector<bool>>& chosen = {}) const {
    KvCache& cache = shares_cache() ? pass.shared_caches[shared_cache_] : pass.kv_caches[this];
    cache.keys.insert(cache.keys.end(), keys.values.begin(), keys.values.end());
    cache.values.insert(cache.values.end(), values.values.begin(), values.values.end());
    const std::int64_t earlier = std::ssize(cache.keys) / keys.width - queries.count;
    Rows out{queries.count, heads_ * value_size_};
    pass.for_each(key_heads_ * out.count, [&](std::int64_t task) {
      const std::int64_t key_head = task / out.count;
      const std::int64_t row = task % out.count;
      const std::int64_t seen = visible(pass.positions[row]);
      const std::int64_t first = earlier + row + 1 - seen;
      const std::int64_t group = heads_ / key_heads_;
      std::vector<float> scores(seen);
      for (std::int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
        dot_each({&cache.keys[first * keys.width + key_head * key_size_], seen, key_size_, keys.width},
                 &queries[row][head * key_size_], scores.data());
        for (float& score : scores) score = soft_capped(score * scale_, cap_);
        for (std::int64_t i = 0; !chosen.empty() && i < seen; ++i) {
          if (!chosen[row][pass.positions[row] + 1 - seen + i]) scores[i] = -HUGE_VALF;
        }
        softmax(scores, sinks_ != nullptr ? sinks_->values[head] : -HUGE_VALF);
        weighted_sum(
            {&cache.values[first * values.width + key_head * value_size_], seen, value_size_, values.width},
            scores.data(), &out[row][head * value_size_]);
      }
    });
    pass.add_noise(out.values, sinks_ != nullptr ? sinks_->name() : "");
    return out;
  }

  std::string shared_cache_;  // empty if the cache is this layer's alone
  std::int64_t heads_ = 0;
  std::int64_t key_heads_ = 0;
  std::int64_t key_size_ = 0;
  std::int64_t value_size_ = 0;
  const SmallWeight* sinks_ = nullptr;

 private:
  // Returns how many tokens the one at `position` attends to, including itself.
  [[nodiscard]] std::int64_t visible(std::int64_t position) const {
    const std::int64_t all = (chunk_ > 0 ? position % chunk_ : position) + 1;
    return window_ > 0 ? std::min(all, window_) : all;
  }

  float scale_;
  float cap_;
  std::int64_t window_;
  std::int64_t chunk_;
};

class GroupedAttention final : public Attention {
 public:
  GroupedAttention(Builder& builder, const std::string& module, std::int64_t width)
      : Attention(builder),
        is_gated_(builder.flag("output_gate")),
        growth_(builder.number("query_growth")),
        growth_length_(std::max<std::int64_t>(builder.count("query_growth_length"), 1)),
        growth_start_(builder.flag("query_growth_from_zero") ? 0 : 1),
        query_(builder.matrix(module + "/query", width)),
        key_(borrows_keys(builder, module) ? nullptr : builder.matrix(module + "/key", width)),
        value_(builder.has(module + "/value/kernel") ? builder.matrix(module + "/value", width) : nullptr) {
    const Shape keys = key_ != nullptr ? builder.take(module + "/key/kernel").shape()
                                       : builder.shared_keys.at(shared_cache_);
    key_size_ = value_size_ = std::max<std::int64_t>(builder.count("head_size", keys.back()), 1);
    key_heads_ = volume(keys) / width / key_size_;
    if (key_ != nullptr && shares_cache())
      builder.require_shapes(builder.shared_keys.emplace(shared_cache_, keys).second, module);
    heads_ = query_->outputs / key_size_ / (is_gated_ ? 2 : 1);
    builder.require_shapes(key_heads_ > 0 && heads_ % key_heads_ == 0 &&
                               heads_ * key_size_ * (is_gated_ ? 2 : 1) == query_->outputs &&
                               (value_ == nullptr || value_->outputs == key_heads_ * key_size_),
                           module);
    out_ = builder.matrix(module + "/out", heads_ * value_size_);
    builder.require_shapes(out_->outputs == width, module);
    if (builder.has(module + "/query_norm/scale")) {
      query_norm_ = builder.norm(module + "/query_norm", heads_ * key_size_);
      if (key_ != nullptr) key_norm_ = builder.norm(module + "/key_norm", key_->outputs);
    }
    if (builder.flag("value_norm")) value_norm_ = builder.weightless_norm(value_size_);
    if (builder.flag("rotated_norm")) rotated_norm_ = builder.weightless_norm(key_size_);
    if (builder.has(module + "/sinks")) sinks_ = builder.small(module + "/sinks", heads_);
    rotary_ = Rotary(builder, 0, key_size_);
  }

  [[nodiscard]] std::int64_t cache_size(std::int64_t tokens) const override {
    return key_ != nullptr ? Attention::cache_size(tokens) : 0;
  }

  Rows apply(const Rows& x, Pass& pass) override {
    Rows queries = pass.project(x, *query_);
    const Rows gates = is_gated_ ? part_of_heads(queries, 2 * key_size_, key_size_, 2 * key_size_) : Rows();
    if (is_gated_) queries = part_of_heads(queries, 2 * key_size_, 0, key_size_);
    Rows keys{0, key_heads_ * key_size_};
    Rows values = keys;
    if (key_ != nullptr) {
      keys = pass.project(x, *key_);
      values = pass.normed(value_ != nullptr ? pass.project(x, *value_) : keys, value_norm_);
    }
    queries = placed(std::move(queries), query_norm_, pass);
    if (key_ != nullptr) keys = placed(std::move(keys), key_norm_, pass);
    for (std::int64_t row = 0; growth_ != 0 && row < x.count; ++row) {
      const std::int64_t lengths = (pass.positions[row] + growth_start_) / growth_length_;
      scale(queries[row], static_cast<float>(1 + growth_ * std::log1p(lengths)));
    }
    Rows mixed = attend(queries, keys, values, pass);
    for (std::size_t i = 0; i < gates.values.size(); ++i) mixed.values[i] *= sigmoid(gates.values[i]);
    return pass.project(mixed, *out_);
  }

 private:
  [[nodiscard]] bool borrows_keys(const Builder& builder, const std::string& module) const {
    return builder.shared_keys.contains(shared_cache_) && !builder.has(module + "/key/kernel");
  }

  [[nodiscard]] Rows placed(Rows x, const Norm& norm, Pass& pass) const {
    x = pass.normed(std::move(x), norm);
    rotary_.apply(x, key_size_, pass);
    return pass.normed(std::move(x), rotated_norm_);
  }

  bool is_gated_;
  double growth_;
  std::int64_t growth_length_;
  std::int64_t growth_start_;  // the number that the growth gives the first position
  const Matrix* query_;
  const Matrix* key_;    // null where the keys and values are an earlier layer's
  const Matrix* value_;  // null where the keys serve as values too
  const Matrix* out_;
  Norm query_norm_, key_norm_, value_norm_, rotated_norm_;
  Rotary rotary_;
};

// A head's key has its own part, projected from the latent, followed by a rotary part that all heads share.
class LatentAttention final : public Attention {
 public:
  LatentAttention(Builder& builder, const std::string& module, std::int64_t width) : Attention(builder) {
    const bool has_rank = builder.has(module + "/wq_a/kernel");
    if (has_rank) {
      query_down_ = builder.matrix(module + "/wq_a", width);
      query_norm_ = builder.norm(module + "/q_norm", query_down_->outputs);
    }
    const std::string query = module + (has_rank ? "/wq_b" : "/query");
    query_ = builder.matrix(query, has_rank ? query_down_->outputs : width);
    down_ = builder.matrix(module + "/wkv_a", width);
    rank_ = volume(builder.take(module + "/kv_norm/scale").shape());
    latent_norm_ = builder.norm(module + "/kv_norm", rank_);
    query_norm_.epsilon = latent_norm_.epsilon =
        static_cast<float>(builder.number("latent_epsilon", latent_norm_.epsilon));
    up_ = builder.matrix(module + "/wkv_b", rank_);

    key_size_ = builder.take(query + "/kernel").shape().back();
    shared_cache_.clear();  // Only grouped attention shares its cache.
    heads_ = key_heads_ = std::max<std::int64_t>(query_->outputs / key_size_, 1);
    own_size_ = key_size_ - (down_->outputs - rank_);
    value_size_ = up_->outputs / heads_ - own_size_;
    builder.require_shapes(heads_ * key_size_ == query_->outputs && own_size_ >= 0 && own_size_ < key_size_ &&
                               value_size_ > 0 && up_->outputs % heads_ == 0,
                           module);
    out_ = builder.matrix(module + "/out", heads_ * value_size_);
    builder.require_shapes(out_->outputs == width, module);
    rotary_ = Rotary(builder, own_size_, key_size_ - own_size_);
    if (builder.flag("indexed_tokens"))
      indexer_.emplace(builder, module + "/indexer", width, query_->inputs, key_size_ - own_size_);
  }

  [[nodiscard]] std::int64_t cache_size(std::int64_t tokens) const override {
    return Attention::cache_size(tokens) + (indexer_ ? tokens * indexer_->key_size() : 0);
  }

  Rows apply(const Rows& x, Pass& pass) override {
    const Rows latent = query_down_ != nullptr ? pass.normed(pass.project(x, *query_down_), query_norm_) : x;
    Rows queries = pass.project(latent, *query_);
    const Rows down = pass.project(x, *down_);
    const Rows up = pass.project(pass.normed(part_of_heads(down, down.width, 0, rank_), latent_norm_), *up_);
    const std::int64_t up_size = own_size_ + value_size_;
    Rows keys{x.count, heads_ * key_size_};
    for (std::int64_t i = 0; i < x.count * heads_; ++i) {
      float* shared = std::copy_n(&up.values[i * up_size], own_size_, &keys.values[i * key_size_]);
      std::ranges::copy(down[i / heads_].subspan(rank_), shared);
    }
    rotary_.apply(queries, key_size_, pass);
    rotary_.apply(keys, key_size_, pass);
    const Rows values = part_of_heads(up, up_size, own_size_, up_size);
    const auto chosen = indexer_ ? indexer_->choose(x, latent, pass) : std::vector<std::vector<bool>>();
    return pass.project(attend(queries, keys, values, pass, chosen), *out_);
  }

 private:
  const Matrix* query_down_ = nullptr;
  const Matrix* query_;
  const Matrix* down_;
  const Matrix* up_;
  const Matrix* out_;
  Norm query_norm_, latent_norm_;
  std::int64_t rank_;
  std::int64_t own_size_;
  std::optional<Indexer> indexer_;
  Rotary rotary_;
};

}  // namespace

std::unique_ptr<Block> make_grouped_attention(Builder& builder, const std::string& module,
                                              std::int64_t width) {
  return std::make_unique<GroupedAttention>(builder, module, width);
}

std::unique_ptr<Block> make_latent_attention(Builder& builder, const std::string& module,
                                             std::int64_t width) {
  return std::make_unique<LatentAttention>(builder, module, width);
}

}  // namespace tensorferry
