// The block that ends a layer of a model with per-layer inputs, which come from the token and not from the
// layer before.
#include <algorithm>
#include <numbers>

#include "forward/blocks.h"
#include "view/views.h"

namespace tensorferry {
namespace {

class LayerInput final : public Block {
 public:
  LayerInput(Builder& builder, const std::string& embedder, std::int64_t layer, std::int64_t width)
      : weights_(builder.weights), activation_(activation_of(builder)) {
    const std::string own = builder.prefix;
    const std::int64_t size = builder.take("per_layer_input_gate/kernel").shape().back();

    // The embedder's table and kernel have the columns of all layers, side by side.
    builder.prefix = embedder + "/";
    const auto columns = [&](const std::string& path) {
      const Tensor all = builder.take(path);
      builder.require_shapes(all.rank() == 2 && all.shape()[1] >= (layer + 1) * size, path);
      return slice(all, 1, layer * size, (layer + 1) * size);
    };
    table_ = {{{builder.prefix + kTable}}, cast(columns(kTable), DType::kFloat32)};
    context_ = weights_.add_matrix(builder.prefix + kContext, columns(kContext), Tensor());
    context_norm_ = builder.norm("per_layer_projection_norm", size);
    builder.require_shapes(context_->inputs == width, kContext);

    builder.prefix = own;
    gate_ = builder.matrix("per_layer_input_gate", width);
    out_ = builder.matrix("per_layer_projection", size);
    builder.require_shapes(gate_->outputs == size && out_->outputs == width, "per_layer_projection");
    out_norm_ = builder.norm("post_per_layer_input_norm", width);
  }

  Rows apply(const Rows& x, Pass& pass) override {
    Rows input = weights_.look_up(table_, pass.ids);
    pass.add_noise(input.values, table_.path.front().text);
    scale(input.values, std::sqrt(static_cast<float>(input.width)));
    Rows context = pass.project(pass.embeddings, *context_);
    scale(context.values, 1 / std::sqrt(static_cast<float>(x.width)));
    input += pass.normed(std::move(context), context_norm_);
    const Rows gates = pass.project(x, *gate_);
    for (std::size_t i = 0; i < gates.values.size(); ++i)
      input.values[i] *= activation_(gates.values[i]) / std::numbers::sqrt2_v<float>;
    return pass.normed(pass.project(input, *out_), out_norm_);
  }

 private:
  static constexpr const char* kTable = "embed_tokens_per_layer";
  static constexpr const char* kContext = "per_layer_model_projection/kernel";

  Weights& weights_;
  Activation activation_;
  Leaf table_;
  const Matrix* context_;
  const Matrix* gate_;
  const Matrix* out_;
  Norm context_norm_, out_norm_;
};

}  // namespace

std::unique_ptr<Block> make_layer_input(Builder& builder, const std::string& embedder, std::int64_t layer,
                                        std::int64_t width) {
  return std::make_unique<LayerInput>(builder, embedder, layer, width);
}

}  // namespace tensorferry
