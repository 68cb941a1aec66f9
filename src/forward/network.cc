#include "forward/network.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/text.h"
#include "engine/budget.h"
#include "forward/activation.h"
#include "forward/blocks.h"
#include "kernel/float_bits.h"
#include "kernel/product.h"
#include "view/views.h"

namespace tensorferry {
namespace {

constexpr const char* kTable = "token_embedder/embedding";
constexpr const char* kHead = "decoder/logits_dense";

// A pass and its caller hold at most this many copies of the rows, at the model's width and at the widest.
constexpr std::int64_t kNarrowCopies = 11;
constexpr std::int64_t kWideCopies = 5;

void copy_column(const Matrix& matrix, std::int64_t column, std::span<float> out) {
  const std::int64_t size = size_of(matrix.panels.tensor.dtype());
  const std::byte* value =
      matrix.kept + column / kPanelWidth * matrix.panel_bytes() + column % kPanelWidth * size;
  for (float& each : out) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, value, size);
    each = size == sizeof(float) ? float_of(bits) : from_bfloat16(bits);
    value += kPanelWidth * size;
  }
}

}  // namespace

Network::Network(const BoundRecipe& model, const Tree& flat) {
  Builder builder(model, flat, weights_);
  if (builder.flag("unsupported"))
    throw invalid("the forward pass has no {}", printable(builder.text("unsupported")));
  const Tensor table = builder.take(kTable);
  builder.require_shapes(table.rank() == 2, kTable);
  const std::string table_name = builder.full_path(kTable);
  embedding_gain_ = static_cast<float>(builder.number("embedding_gain", 1));
  table_ = {{{table_name}}, cast(table, DType::kFloat32)};
  embedding_ = &untied_.emplace(table_name, transpose(table, {{1, 0}}), Tensor());
  stages_.push_back({std::nullopt, "embedding", builder.drain_names()});

  std::int64_t layer = 0;
  model.for_each_layer([&] { add_layer(builder, layer++); });

  builder.prefix.clear();
  last_norm_ = builder.norm("decoder/decoder_norm", width());
  if (builder.has(std::string(kHead) + "/kernel")) {
    head_ = builder.matrix(kHead, width());
  } else {
    head_ = embedding_ = weights_.add_matrix(table_name, transpose(table, {{1, 0}}), Tensor());
  }
  logit_scale_ = static_cast<float>(builder.number("logit_scale", 1));
  logit_cap_ = static_cast<float>(builder.number("logit_cap"));
  head_tensors_ = builder.drain_names();
  if (head_ == embedding_) head_tensors_.push_back(table_name);
  builder.require_all_taken();
  tensors_ = builder.tensors();
}

void Network::add_layer(Builder& builder, std::int64_t layer) {
  constexpr std::array kKinds{make_grouped_attention, make_latent_attention, make_delta_net};
  builder.prefix = fmt::format("decoder/layers_{}/", layer);
  const auto norm = [&](const char* key) { return builder.norm(builder.text(key), width()); };
  const auto gain = static_cast<float>(builder.number("residual_gain", 1));
  const auto make_attention = kKinds.at(builder.choice("attention_kind", {"grouped", "latent", "delta"}));
  residuals_.push_back({norm("attention_norm"), make_attention(builder, builder.text("attention"), width()),
                        norm("attention_post_norm"), nullptr, gain});
  windows_.insert({builder.count("window"), builder.count("chunk")});
  windows_.erase(0);
  stages_.push_back({layer, "attention", builder.drain_names(), false});
  residuals_.push_back({{}, make_feed_forward(builder, width()), norm("mlp_post_norm"), nullptr, gain});
  std::string name = builder.flag("experts") ? "experts" : "mlp";
  if (builder.flag("layer_inputs")) {
    stages_.push_back({layer, std::exchange(name, "input"), builder.drain_names(), false});
    residuals_.push_back({{}, make_layer_input(builder, builder.text("layer_inputs"), layer, width())});
  }
  if (builder.flag("layer_scale")) residuals_.back().scale = builder.small(builder.text("layer_scale"), 1);
  stages_.push_back({layer, name, builder.drain_names()});
}

bool Network::routes() const { return std::ranges::count(stages_, "experts", &Stage::name) > 0; }

void Network::prepare(const Workload& workload, std::int64_t memory, const Resources& resources) {
  cached_tokens_ = workload.cached_tokens;
  std::int64_t values = workload.rows * (kNarrowCopies * width() + kWideCopies * weights_.widest(head_));
  for (const Residual& residual : residuals_) {
    if (cached_tokens_ > 0 || residual.block->shares_cache())
      values += residual.block->cache_size(cached_tokens_ > 0 ? cached_tokens_ : workload.rows);
  }
  const std::int64_t bytes = values * size_of(DType::kFloat32);
  if (4 * bytes > 3 * memory) {
    throw advise(invalid("the activations of {} take {}, which is too much of the memory budget",
                         counted(std::max(workload.rows, cached_tokens_), "token"), format_bytes(bytes)),
                 {},
                 fmt::format("give fewer tokens, or a larger --memory: {}MiB is enough",
                             4 * bytes / kMiB + 64 * budget_of(resources).threads));
  }
  weights_.prepare(memory - bytes, cached_tokens_ > 0, resources);
  if (!routes()) weights_.keep({{embedding_}});
}

void Network::require_ids(std::span<const std::int64_t> ids) const {
  for (const std::int64_t id : ids) {
    if (id >= 0 && id < embedding_->outputs) continue;
    throw advise(
        invalid("there is no token {}: the model's ids go from 0 to {}", id, embedding_->outputs - 1),
        "the ids come from the tokenizer of another model");
  }
}

Rows Network::embed(std::span<const std::int64_t> ids, Pass& pass) const {
  Rows x = embedding_->kept != nullptr ? Rows{std::ssize(ids), width()} : weights_.look_up(table_, ids);
  for (std::int64_t row = 0; embedding_->kept != nullptr && row < x.count; ++row)
    copy_column(*embedding_, ids[row], x[row]);
  pass.add_noise(x.values, table_.path.front().text);
  if (embedding_gain_ != 1) scale(x.values, embedding_gain_);
  return x;
}

void Network::advance(std::size_t stage, std::span<const std::int64_t> ids, Rows& x, Pass& pass) {
  if (stage == 0) {
    pass.embeddings = x = embed(ids, pass);
    pass.ids.assign(ids.begin(), ids.end());
    if (cached_tokens_ == 0) pass.shared_caches.clear();
    return;
  }
  const Residual& residual = residuals_[stage - 1];
  Rows change = pass.normed(residual.block->apply(pass.normed(x, residual.before), pass), residual.after);
  if (residual.gain != 1) scale(change.values, residual.gain);
  x += change;
  if (residual.scale != nullptr) scale(x.values, residual.scale->values[0]);
  pass.add_noise(x.values, residual.scale != nullptr ? residual.scale->name() : "");
  if (cached_tokens_ == 0) pass.kv_caches.clear();
}

Rows Network::logits(const Rows& finished, std::int64_t first, std::int64_t last, Pass& pass) const {
  Rows logits = pass.project(finished, *head_, first, last);
  if (logit_scale_ == 1 && logit_cap_ == 0) return logits;
  pass.for_each(logits.count, [&](std::int64_t row) {
    for (float& logit : logits[row]) logit = soft_capped(logit * logit_scale_, logit_cap_);
  });
  return logits;
}

}  // namespace tensorferry
