#include "ops/verify/reference.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "engine/fill.h"
#include "kernel/float_bits.h"
#include "view/views.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kUsualTokens = 64;

// MaxText pads or truncates some vocabularies by a few rows that belong to no token.
void require_same_model(const Network& network, std::int64_t vocabulary, std::int64_t layers,
                        std::int64_t width) {
  const auto require = [](bool holds, std::int64_t ours, std::int64_t theirs, const char* what) {
    if (holds) return;
    throw advise(mismatch("the checkpoint has {} {}, and the reference {}", ours, what, theirs),
                 "they are not of the same model");
  };
  const std::int64_t gap = std::abs(vocabulary - network.vocabulary());
  require(gap <= 256 && 100 * gap <= vocabulary, network.vocabulary(), vocabulary,
          "tokens in its vocabulary");
  require(layers == network.layers(), network.layers(), layers, "layers");
  require(width == network.width(), network.width(), width, "values in a hidden state");
}

class Recorded final : public Reference {
 public:
  Recorded(Recording recording, const Network& network, const Resources& resources)
      : network_(network),
        resources_(resources),
        logits_{{{"logits"}}, cast(recording.logits, DType::kFloat32)} {
    ids = std::move(recording.ids);
    positions = std::move(recording.positions);
    vocabulary = recording.logits.shape()[1];
    has_states = static_cast<bool>(recording.states);
    if (has_states) state_dtype = recording.states.dtype();
    if (has_states) states_ = {{{"layer_states"}}, cast(recording.states, DType::kFloat32)};
    require_same_model(network, vocabulary, has_states ? recording.states.shape()[0] - 1 : network.layers(),
                       has_states ? recording.states.shape()[2] : network.width());
    precision = narrowest_dtype();
  }

  const Rows* state_after(std::size_t number) override {
    const Stage& stage = network_.stages()[number];
    if (!has_states || !stage.ends_layer) return nullptr;
    state_ = read(states_, {{stage.layer.value_or(-1) + 1, 0, 0}, {1, std::ssize(ids), network_.width()}});
    return &state_;
  }

  Rows logits(std::int64_t first, std::int64_t last) override {
    return read(logits_, {{0, first}, {std::ssize(ids), last - first}});
  }

 private:
  [[nodiscard]] Rows read(const Leaf& leaf, const Box& box) {
    Rows rows{box.shape.end()[-2], box.shape.back()};
    fill({{&leaf, box, std::as_writable_bytes(std::span(rows.values))}}, resources_);
    is_finite = is_finite && rows.is_finite();
    return rows;
  }

  // Logits are often upcast before they are stored, so their precision is inferred from their values.
  [[nodiscard]] DType narrowest_dtype() {
    const Rows last = read(logits_, {{std::ssize(ids) - 1, 0}, {1, vocabulary}});
    const auto fits = [&](auto round, auto to_float) {
      return std::ranges::all_of(last.values, [&](float logit) { return to_float(round(logit)) == logit; });
    };
    if (fits([](float x) { return to_bfloat16(x); }, [](std::uint32_t x) { return from_bfloat16(x); }))
      return DType::kBfloat16;
    return fits([](float x) { return to_float16(x); }, [](std::uint32_t x) { return from_float16(x); })
               ? DType::kFloat16
               : DType::kFloat32;
  }

  const Network& network_;
  Resources resources_;
  Leaf logits_;
  Leaf states_;
  Rows state_;
};

class Running final : public Reference {
 public:
  Running(Network& network, std::vector<std::int64_t> tokens, ThreadPool& pool)
      : network_(network), pass_(pool, counting(tokens.size())) {
    ids = std::move(tokens);
    positions = pass_.positions;
    vocabulary = network.vocabulary();
    has_states = true;
  }

  const Rows* state_after(std::size_t stage) override {
    network_.advance(stage, ids, state_, pass_);
    is_finite = is_finite && state_.is_finite();
    if (stage + 1 == network_.stages().size()) finished_ = network_.finish(state_, pass_);
    return &state_;
  }

  Rows logits(std::int64_t first, std::int64_t last) override {
    return network_.logits(finished_, first, last, pass_);
  }

 private:
  static std::vector<std::int64_t> counting(std::size_t count) {
    std::vector<std::int64_t> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    return numbers;
  }

  Network& network_;
  Pass pass_;
  Rows state_;
  Rows finished_;
};

}  // namespace

std::unique_ptr<Reference> recorded_reference(Recording recording, const Network& network,
                                              const Resources& resources) {
  return std::make_unique<Recorded>(std::move(recording), network, resources);
}

std::unique_ptr<Reference> running_reference(Network& other, const Network& network,
                                             std::vector<std::int64_t> ids, ThreadPool& pool) {
  require_same_model(network, other.vocabulary(), other.layers(), other.width());
  if (ids.empty()) {
    std::minstd_rand random;
    ids.resize(kUsualTokens);
    for (std::int64_t& id : ids)
      id = static_cast<std::int64_t>(random()) % std::min(network.vocabulary(), other.vocabulary());
  }
  return std::make_unique<Running>(other, std::move(ids), pool);
}

}  // namespace tensorferry
