#include "match/match.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "core/error.h"
#include "match/diagnosis.h"
#include "trees.h"

namespace tensorferry {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

Tree model(int layers, const std::string& prefix = "decoder/", std::int64_t width = 8) {
  Tree tree =
      tree_of({{"token_embedder/embedding", {16, width}}, {prefix + "logits_dense/kernel", {width, 16}}});
  for (int layer = 0; layer < layers; ++layer) {
    for (const char* name : {"mlp/wi_0", "mlp/wi_1", "attention/query"}) {
      tree.push_back(leaf_at(fmt::format("{}layers_{}/{}/kernel", prefix, layer, name), {width, 4}));
    }
  }
  return tree;
}

Tree without(Tree tree, const std::string& part) {
  std::erase_if(tree, [&](const Leaf& leaf) { return join(leaf.path).find(part) != std::string::npos; });
  return tree;
}

Tree with(Tree tree, const std::string& name, const Shape& shape = {2}) {
  tree.push_back(leaf_at(name, shape));
  return tree;
}

std::string diagnosis(const Tree& found, const Tree& expected = model(3)) {
  return error_of([&] {
    const Match result = match(found, expected);
    if (!result.ok()) throw about("cannot load x", diagnose(found, expected, result).error());
  });
}

TEST(Match, SortsEveryLeafIntoOneList) {
  const Match result = match(tree_of({{"a", {2}}, {"b", {2}}, {"c", {2}}, {"a", {2}}}),
                             tree_of({{"d", {2}}, {"b", {3}}, {"a", {2}}}));
  EXPECT_THAT(result.matched, testing::ElementsAre(testing::FieldsAre(0, 2)));
  EXPECT_THAT(result.misshapen, testing::ElementsAre(testing::FieldsAre(1, 1)));
  EXPECT_THAT(result.missing, testing::ElementsAre(0));
  EXPECT_THAT(result.surplus, testing::ElementsAre(2, 3));
}

TEST(Match, GoesByKeysAndShapesNotByDtypes) {
  const Tree nested = tree_of({{"a/0", {2}}});
  EXPECT_TRUE(match({{{{"a"}, {"0", true}}, zeros(DType::kFloat32, {2})}}, nested).ok());
  EXPECT_FALSE(match({{{{"a/0"}}, nested[0].tensor}}, nested).ok());
  EXPECT_FALSE(match({{nested[0].path, {}, Leaf::Kind::kNone}}, nested).ok());
}

TEST(Match, ZeroMatchesIsNeverSuccess) {
  EXPECT_THAT(diagnosis({}, {}), HasSubstr("it holds no tensors"));
  EXPECT_THAT(diagnosis(tree_of({{"x", {1}}})),
              HasSubstr("nothing matches: it has 1 tensor, and the model has 11"));
}

TEST(Diagnosis, CountsLayers) {
  EXPECT_THAT(diagnosis(model(2)), AllOf(StartsWith("cannot load x: it has 2 layers, but the model has 3"),
                                         HasSubstr("decoder/layers_2/mlp/wi_0/kernel  bfloat16[8, 4]")));
  EXPECT_THAT(diagnosis(model(40)),
              AllOf(HasSubstr("it has 40 layers, but the model has 3"), HasSubstr("surplus (111 tensors)"),
                    HasSubstr("decoder/layers_{3..39}/mlp/wi_1/kernel")));
  EXPECT_THAT(diagnosis(model(2, "decoder/", 6)), HasSubstr("another size of the model"));
}

TEST(Diagnosis, NamesAMissingWeightWithItsType) {
  EXPECT_THAT(
      diagnosis(without(model(3), "layers_1/mlp/wi_1")),
      AllOf(HasSubstr("it lacks 1 tensor"), HasSubstr("decoder/layers_1/mlp/wi_1/kernel  bfloat16[8, 4]")));
  EXPECT_THAT(diagnosis(without(model(3), "logits_dense")), HasSubstr("the model's head is not tied"));
  EXPECT_THAT(diagnosis(model(3), without(model(3), "logits_dense")), HasSubstr("the model's head is tied"));
}

TEST(Diagnosis, GivesBothShapes) {
  EXPECT_THAT(
      diagnosis(model(3, "decoder/", 6)),
      HasSubstr("decoder/layers_{0..2}/mlp/wi_0/kernel  bfloat16[6, 4], but the model has bfloat16[8, 4]"));
  EXPECT_THAT(diagnosis(with(without(model(3), "embedding"), "token_embedder/embedding", {20, 8})),
              HasSubstr("vocab_size"));
}

TEST(Diagnosis, FindsAChangeOfPrefix) {
  EXPECT_THAT(diagnosis(model(3, "module/decoder/")),
              AllOf(HasSubstr("named like module/decoder/logits_dense/kernel"),
                    HasSubstr("10 of the 10 tensors missing")));
}

TEST(Diagnosis, NamesFusedWeights) {
  EXPECT_THAT(
      diagnosis(with(without(model(1), "query"), "decoder/layers_0/attention/qkv_proj/kernel"), model(1)),
      HasSubstr("fused_qkv=true"));
  EXPECT_THAT(diagnosis(with(without(model(1), "wi_"), "decoder/layers_0/mlp/wi/kernel"), model(1)),
              HasSubstr("fused_mlp=true"));
  EXPECT_THAT(diagnosis(tree_of({{"moe/wi", {4}}}), tree_of({{"moe/wi_0", {2}}})),
              HasSubstr("prefuse_moe_weights=true"));
  EXPECT_THAT(diagnosis(tree_of({{"moe/wi_1", {2}}}), tree_of({{"moe/wi_0", {2}}})), Not(HasSubstr("fuse")));
}

TEST(Diagnosis, NamesAnAdapter) {
  const std::string factor = "decoder/layers_0/mlp/wi_0/kernel_lora_a";
  EXPECT_THAT(diagnosis(with(model(3), factor)), HasSubstr("has not been merged"));
  EXPECT_THAT(diagnosis(with({}, factor)), HasSubstr("only a LoRA adapter"));
}

TEST(Diagnosis, IsShortAndSafeToPrint) {
  Tree found = with(model(3), "\x1b[2J");
  for (char letter = 'a'; letter <= 'z'; ++letter) found = with(found, std::string(1, letter));
  EXPECT_THAT(diagnosis(found),
              AllOf(HasSubstr("\\x1b[2J"), Not(HasSubstr("\x1b")), HasSubstr("and 11 more")));
}

TEST(Diagnosis, ContrastsOneWeightUnderBothNames) {
  const Tree found = tree_of({{"layers/wo", {4, 2, 8}}, {"layers/wi", {8, 2, 4}}});
  const Tree expected = tree_of({{"layers_0/wi", {8, 4}}, {"layers_1/wi", {8, 4}}});
  EXPECT_THAT(
      contrast(found, expected, match(found, expected)),
      AllOf(HasSubstr("layers/wi         bfloat16[8, 2, 4]"), HasSubstr("layers_{0..1}/wi  bfloat16[8, 4]")));
}

}  // namespace
}  // namespace tensorferry
