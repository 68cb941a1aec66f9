// Gated DeltaNet: linear attention through a fixed-size state, which each token decays and updates.
#include <algorithm>

#include "forward/activation.h"
#include "forward/blocks.h"
#include "kernel/product.h"

namespace tensorferry {
namespace {

void to_unit_length(std::span<float> values, float factor) {
  float squares = 0;
  dot_each({values.data(), 1, std::ssize(values), 0}, values.data(), &squares);
  scale(values, factor / std::sqrt(squares + 1e-6F));
}

// Its KvCache holds the convolution's last inputs as `keys`, and the value heads' states as `values`.
class DeltaNet final : public Block {
 public:
  DeltaNet(Builder& builder, const std::string& module, std::int64_t width)
      : projection_(builder.matrix(module + "/in_proj_qkvz", width)),
        rates_(builder.matrix(module + "/in_proj_ba", width)),
        convolution_(builder.small(module + "/conv1d/kernel")),
        decays_(builder.small(module + "/A_log")),
        groups_(std::max<std::int64_t>(builder.count("key_heads"), 1)),
        heads_(volume(decays_->leaf.tensor.shape())),
        members_(heads_ / groups_),
        biases_(builder.small(module + "/dt_bias", heads_)),
        norm_(builder.norm(module + "/norm/rms_norm", 0)),
        value_size_(norm_.size),
        taps_(convolution_->leaf.tensor.shape().front()),
        channels_(volume(convolution_->leaf.tensor.shape()) / taps_),
        key_size_((channels_ - heads_ * value_size_) / 2 / groups_),
        out_(builder.matrix(module + "/out_proj", heads_ * value_size_)) {
    norm_.offset = 0;
    builder.require_shapes(members_ * groups_ == heads_ && key_size_ > 0 &&
                               channels_ == 2 * groups_ * key_size_ + heads_ * value_size_ &&
                               projection_->outputs == channels_ + heads_ * value_size_ &&
                               rates_->outputs == 2 * heads_ && out_->outputs == width,
                           module);
  }

  [[nodiscard]] std::int64_t cache_size(std::int64_t /*tokens*/) const override {
    return taps_ * channels_ + heads_ * key_size_ * value_size_;
  }

  Rows apply(const Rows& x, Pass& pass) override {
    const Rows projected = pass.project(x, *projection_);
    const Rows rates = pass.project(x, *rates_);
    KvCache& cache = pass.kv_caches[this];
    cache.keys.resize(taps_ * channels_);
    cache.values.resize(heads_ * key_size_ * value_size_);
    Rows mixed{x.count, heads_ * value_size_};
    pass.for_each(groups_, [&](std::int64_t group) {
      const std::int64_t size = projected.width / groups_;
      for (std::int64_t row = 0; row < x.count; ++row) {
        step(group, pass.positions[row] == 0, projected[row].subspan(group * size, size),
             rates[row].subspan(2 * group * members_), cache, mixed[row]);
      }
    });
    pass.add_noise(mixed.values, convolution_->name());
    return pass.project(mixed, *out_);
  }

 private:
  // The kernel has all queries, then all keys, then all values. `inputs` has those of one key head.
  [[nodiscard]] std::vector<float> convolve(std::int64_t group, bool is_first, std::span<const float> inputs,
                                            KvCache& cache) const {
    std::vector<float> out(channels_ / groups_);
    for (std::int64_t i = 0; i < std::ssize(out); ++i) {
      const std::int64_t channel = i < 2 * key_size_
                                       ? (i / key_size_ * groups_ + group) * key_size_ + i % key_size_
                                       : 2 * (groups_ - 1) * key_size_ + group * members_ * value_size_ + i;
      float* last = &cache.keys[channel * taps_];
      for (std::int64_t tap = 0; tap < taps_; ++tap) {
        last[tap] = tap + 1 == taps_ ? inputs[i] : is_first ? 0 : last[tap + 1];
        out[i] += last[tap] * convolution_->values[tap * channels_ + channel];
      }
      out[i] = silu(out[i]);
    }
    return out;
  }

  // Processes one token for the value heads of one key head.
  void step(std::int64_t group, bool is_first, std::span<const float> inputs, std::span<const float> rates,
            KvCache& cache, std::span<float> mixed) const {
    std::vector<float> convolved = convolve(group, is_first, inputs, cache);
    const std::span<float> query = std::span(convolved).first(key_size_);
    const std::span<float> key = std::span(convolved).subspan(key_size_, key_size_);
    to_unit_length(query, 1 / std::sqrt(static_cast<float>(key_size_)));
    to_unit_length(key, 1);
    for (std::int64_t member = 0; member < members_; ++member) {
      const std::int64_t head = group * members_ + member;
      const std::span<float> state =
          std::span(cache.values).subspan(head * key_size_ * value_size_, key_size_ * value_size_);
      const Vectors state_rows{state.data(), key_size_, value_size_, value_size_};
      const float* value = &convolved[2 * key_size_ + member * value_size_];
      const float* gate = &inputs[convolved.size() + member * value_size_];
      const std::span<float> out = mixed.subspan(head * value_size_, value_size_);

      if (is_first) std::ranges::fill(state, 0);
      scale(state, std::exp(-std::exp(decays_->values[head]) *
                            softplus(rates[members_ + member] + biases_->values[head])));
      weighted_sum(state_rows, key.data(), out.data());
      const float rate = sigmoid(rates[member]);
      for (std::int64_t v = 0; v < value_size_; ++v) out[v] = rate * (value[v] - out[v]);
      for (std::int64_t k = 0; k < key_size_; ++k) {
        for (std::int64_t v = 0; v < value_size_; ++v) state[k * value_size_ + v] += key[k] * out[v];
      }
      weighted_sum(state_rows, query.data(), out.data());
      normalize(out, norm_);
      for (std::int64_t v = 0; v < value_size_; ++v) out[v] *= silu(gate[v]);
    }
  }

  const Matrix* projection_;
  const Matrix* rates_;
  const SmallWeight* convolution_;
  const SmallWeight* decays_;
  std::int64_t groups_;
  std::int64_t heads_;
  std::int64_t members_;
  const SmallWeight* biases_;
  Norm norm_;
  std::int64_t value_size_;
  std::int64_t taps_;
  std::int64_t channels_;
  std::int64_t key_size_;
  const Matrix* out_;
};

}  // namespace

std::unique_ptr<Block> make_delta_net(Builder& builder, const std::string& module, std::int64_t width) {
  return std::make_unique<DeltaNet>(builder, module, width);
}

}  // namespace tensorferry
