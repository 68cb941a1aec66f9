#include "maxtext/wrapping.h"

#include <gmock/gmock.h>

#include "trees.h"

namespace tensorferry {
namespace {

using testing::FieldsAre;
using testing::HasSubstr;
using testing::UnorderedElementsAre;

const std::string kNorm = "decoder/decoder_norm/scale";
const std::string kBias = "decoder/moe_layers/DeepSeekMoeBlock_0/MoeBlock_0/gate/bias";

Unwrapped unwrap(const std::vector<std::string>& names) {
  Tree tree;
  for (const std::string& name : names) tree.push_back(leaf_at(name));
  return unwrap_weights(tree).value_or(Unwrapped{});
}

TEST(Wrapping, EveryWrappingGivesTheSameWeights) {
  for (const std::string root :
       {"params/params/", "params/", "", "base/", "model/", "params/params/params/", "policy/"}) {
    for (const std::string tail : {"", "/value"}) {
      const auto wrapped = [&](const std::string& name) {
        return std::string(root).append(name).append(tail);
      };
      const Unwrapped found = unwrap({wrapped(kNorm), wrapped("vision_encoder/value/kernel"), "step"});
      EXPECT_EQ(outline(found.weights),
                (Outline{"params/" + kNorm + " [2]", "params/vision_encoder/value/kernel [2]"}))
          << root << tail;
      EXPECT_THAT(found.left_out, UnorderedElementsAre(FieldsAre("step", "step counter")));
      EXPECT_EQ(found.odd_wrapping.empty(), root == "params/params/" && tail.empty());
    }
  }
}

TEST(Wrapping, ListsAllThatIsNoWeight) {
  const Unwrapped found = unwrap(
      {"params/params/" + kNorm, "opt_state/0/mu/params/" + kNorm, "nnx_aux/model/decoder/rngs/dropout/key",
       "params/params/decoder/layers/mlp/to_nnx__rngs/aqt/count",
       "params/_overwrite_with_gradient/decoder/layers/mlp/scale", "params/reference_params/" + kNorm});
  EXPECT_EQ(outline(found.weights), Outline{"params/" + kNorm + " [2]"});
  EXPECT_THAT(found.left_out,
              UnorderedElementsAre(FieldsAre(HasSubstr("mu"), "optimizer state"),
                                   FieldsAre(HasSubstr("dropout"), "RNG state"),
                                   FieldsAre(HasSubstr("aqt"), "RNG state"),
                                   FieldsAre(HasSubstr("gradient"), "quantization statistics"),
                                   FieldsAre(HasSubstr("reference"), "outside the model")));
}

TEST(Wrapping, FindsTheRouterBiasWhereverItIsKept) {
  for (const char* place : {"params/MoEBiasVar/", "nnx_aux/model/", "params/params/"}) {
    EXPECT_EQ(outline(unwrap({"params/params/" + kNorm, place + kBias}).weights),
              (Outline{"params/" + kNorm + " [2]", "MoEBiasVar/" + kBias + " [2]"}))
        << place;
  }
  EXPECT_THAT(
      unwrap({"params/params/" + kNorm, "params/params/" + kBias, "params/MoEBiasVar/" + kBias}).left_out,
      UnorderedElementsAre(FieldsAre("params/params/" + kBias, HasSubstr("second copy"))));
}

TEST(Wrapping, KeepsAdaptersAndUnknownVariables) {
  const std::string factor = "params/params/decoder/layers/mlp/wo/kernel_lora_a";
  const std::string table = "nnx_aux/model/decoder/layers/table";
  EXPECT_EQ(outline(wrap_weights(unwrap({factor, table}).weights)),
            (Outline{factor + " [2]", table + " [2]", "step []"}));
}

TEST(Wrapping, FindsNoModelWhereThereIsNone) {
  EXPECT_FALSE(unwrap_weights(
      tree_of({{"model.layers.0.mlp.weight", {2}}, {"decoder/conv/kernel", {2}}, {"step", {}}})));
  EXPECT_FALSE(unwrap_weights(tree_of({{"opt_state/0/mu/" + kNorm, {2}}})));
}

TEST(Wrapping, DoesNotChooseBetweenTwoModels) {
  EXPECT_THAT(error_of([] {
                unwrap({"student/" + kNorm, "teacher/" + kNorm});
              }),
              HasSubstr("student/, teacher/"));
}

}  // namespace
}  // namespace tensorferry
