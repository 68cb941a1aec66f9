#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>
#include <numeric>

#include "core/error.h"
#include "recipe/bound_recipe.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::string evaluate(const std::string& text) {
  const Definitions none;
  Scope scope(none, none);
  scope.set("config",
            parse_json(R"({"n": 6, "off": false, "none": null, "by": {"05": {"d": 2}}, "l": [4, 5]})"));
  return scope.evaluate(parse_expression(text, "test:1")).plain();
}

TEST(Expression, FollowsPython) {
  EXPECT_EQ(evaluate("1 + 2 * 3 - -4"), "11");
  EXPECT_EQ(evaluate("[7 // 2, 7 / 2, -1 % 6, 8 - 2 - 1]"), "[3,3.5,5,5]");
  EXPECT_EQ(evaluate("'a' if config.n > 6 else 'b' if not config.n in [1, 2] else 'c'"), "b");
  EXPECT_EQ(evaluate("[0 or 5, 2 and 3, 1 == 1.0, 'a' == 1]"), "[5,3,true,false]");
}

TEST(Expression, OnlyNullFallsBack) {
  EXPECT_EQ(evaluate("[config.none ?? 1, config.absent.deeper ?? 2, config.off ?? 3]"), "[1,2,false]");
  EXPECT_EQ(evaluate("1 if config.off"), "null");
}

TEST(Expression, NumbersPickFromListsAndNumberedKeys) {
  EXPECT_EQ(evaluate("[config.by[5].d, config.l[1], config.l[2], find(config.l, 5)]"), "[2,5,null,1]");
  EXPECT_EQ(evaluate("'layers.{config.n - 1}.w'"), "layers.5.w");
}

TEST(Expression, NamesWhatHasNoValue) {
  EXPECT_THAT([] { evaluate("config.none + 1"); }, ThrowsMessage<Error>(HasSubstr("`config.none` is null")));
  EXPECT_THAT([] { evaluate("1 / (config.n - 6)"); }, ThrowsMessage<Error>(HasSubstr("`config.n - 6` is 0")));
}

Tensor ramp(const Shape& shape, float first = 0) {
  std::vector<float> values(volume(shape));
  std::iota(values.begin(), values.end(), first);
  return literal(DType::kFloat32, shape, std::as_bytes(std::span(values)));
}

std::vector<float> floats_of(const Tensor& tensor) {
  std::vector<float> values(volume(tensor.shape()));
  std::memcpy(values.data(), read_tensor(tensor).data(), tensor.bytes());
  return values;
}

// Rearranges towards MaxText, and checks that the other direction undoes it.
std::vector<Tensor> there(const std::string& text, const AxisSizes& sizes,
                          const std::vector<Tensor>& tensors) {
  const Axes axes = parse_axes(text, "test:1");
  std::vector<Tensor> result = rearrange(tensors, axes.hf, axes.maxtext, sizes);
  const std::vector<Tensor> back = rearrange(result, axes.maxtext, axes.hf, sizes);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    EXPECT_EQ(back[i].shape(), tensors[i].shape());
    EXPECT_EQ(floats_of(back[i]), floats_of(tensors[i]));
  }
  return result;
}

TEST(Axes, InterleaveTheHalvesOfAHead) {
  const auto result = there("(2 half) -> 1 (half 2)", {{"half", 3}}, {ramp({6})});
  EXPECT_EQ(result[0].shape(), (Shape{1, 6}));
  EXPECT_THAT(floats_of(result[0]), ElementsAre(0, 3, 1, 4, 2, 5));
}

TEST(Axes, SplitByHalvesOrByTurns) {
  EXPECT_THAT(floats_of(there("(n + n) -> n, n", {{"n", 3}}, {ramp({6})})[1]), ElementsAre(3, 4, 5));
  EXPECT_THAT(floats_of(there("(n (1 + 1)) -> n, n", {{"n", 3}}, {ramp({6})})[1]), ElementsAre(1, 3, 5));
}

TEST(Axes, JoinUnequalPiecesByGroup) {
  const auto result =
      there("(g + g k), (g k) -> (g (1 + k + k))", {{"g", 2}, {"k", 2}}, {ramp({6}), ramp({4}, 10)});
  EXPECT_THAT(floats_of(result[0]), ElementsAre(0, 2, 3, 10, 11, 1, 4, 5, 12, 13));
}

const std::string kHead = "version: 1\nname: mine\nmodel_types: [mine]\ninclude: [qwen3]\n";

std::vector<Mapping> work_out(const std::string& text,
                              const std::string& config = R"({"model_type": "mine"})") {
  return BoundRecipe(std::make_shared<const Recipe>(parse_recipe(text, "mine.yaml")), parse_json(config))
      .mappings();
}

TEST(Recipe, AWrongOneIsRefusedWithItsLine) {
  const std::vector<std::array<const char*, 3>> cases = {
      {"tensor: []", "5", "did you mean tensors"},
      {"let:\n  a: 1\n  a: 2", "7", "`a` is given twice"},
      {"let:\n  a: 1 +", "6", "expected a value"},
      {"let:\n  a: hedas", "6", "did you mean heads"},
      {"let:\n  a: cbrt(8)", "6", "no function `cbrt`"},
      {"let:\n  embed: embed + 1", "6", "defined by itself"},
      {"let:\n  a: [1\nb: 2", "7", "not YAML"},
      {"layers:\n  scheme: spiral", "6", "spiral"},
      {"tensors:\n  - {hf: a, maxtext: b}", "6", "`axes` is missing"},
      {"tensors:\n  - hf: {a}.b\n    maxtext: b", "6", ""},
      {"tensors:\n  - hf: a\n    maxtext: b\n    axes: embed mlp -> embed", "8", "cannot become"},
      {"tensors:\n  - {hf: a, maxtext: b, axes: embed embed}", "6", "twice"},
      {"tensors:\n  - {hf: a, maxtext: [b, c], axes: embed}", "6", "`maxtext` has 2"},
      {"tensors:\n  - {hf: a, maxtext: b, axes: embed, scale: 0}", "6", "cannot be undone"},
      {"tensors:\n  - {hf: a, maxtext: b, axes: embed, dtype: int8}", "6", "float32"},
      {"tensors:\n  - {hf: model.norm.weight, maxtext: b, axes: embed}", "6", "a second rule"},
      {"tensors:\n  - include: blocks/nroms", "6", "did you mean blocks/norms"},
      {"defaults:\n  a: &loop [*loop]", "6", "inside what it stands for"},
      {"defaults:\n  a: &a {b: 1}\n  <<: *a", "7", "merges nothing"},
      {"defaults:\n  mlp_bias: no", "6", "write false"},
      {"---\nname: other", "6", "a second document"},
  };
  for (const auto& row : cases) {
    EXPECT_THAT(
        [&] { work_out(kHead + row[0] + "\n"); },
        ThrowsMessage<Error>(AllOf(HasSubstr(fmt::format("mine.yaml:{}", row[1])), HasSubstr(row[2]))))
        << row[0];
  }
  EXPECT_THAT([] { work_out("version: 2\nnew_key: 1\n"); },
              ThrowsMessage<Error>(HasSubstr("reads version 1")));
}

std::string times(int count, const char* format) {
  std::string text;
  for (int i = 0; i < count; ++i) text += fmt::format(fmt::runtime(format), i, i + 1);
  return text;
}

TEST(Recipe, OnePastALimitIsRefusedByThatLimit) {
  const std::vector<std::pair<std::string, const char*>> cases = {
      {"summary: &long " + std::string(2000, 'a') + "\ndefaults:\n" + times(200, "  a{}: *long\n"),
       "262144 bytes"},
      {"defaults:\n  a0: &a0 1\n" + times(20, "  a{1}: &a{1} [*a{0}, *a{0}]\n"), "10000 entries"},
      {"defaults:\n  a: " + std::string(40, '[') + std::string(40, ']'), "32 levels"},
      {"let:\n  a: " + std::string(40, '('), "32 nested brackets"},
      {"tensors:\n" + times(101, "  - include: blocks/norms\n"), "100 includes"},
      {"tensors:\n- when: 1" + times(200, "+1") + "\n  tensors:\n" + times(130, "  - {{tensors: []}}\n"),
       "50000 terms"},
      {"choices:\n  many:\n" + times(101, "    f{}: {{}}\n"), "100 forms"},
      {"tensors:\n  - {hf: a, maxtext: a, axes: " + times(7, "(1 + 1) ") + "}", "64 pieces"},
      {"let:\n  layers: 10001", "from 1 to 10000"},
      {"let:\n  a0: [1]\n  embed: len(a20)\n" + times(20, "  a{1}: [a{0}, a{0}]\n"), "too long a list"},
      {"defaults: {long: " + std::string(100'000, 'a') +
           "}\nlet: {layers: 9000, tied: any_layer(not config.long)}",
       "10000000 steps"},
  };
  for (const auto& row : cases)
    EXPECT_THAT([&] { work_out(kHead + row.first + "\n"); }, ThrowsMessage<Error>(HasSubstr(row.second)));
}

TEST(Recipe, MayBeSavedOnWindows) {
  const std::string text =
      "\xEF\xBB\xBFversion: 1\r\nname: mine\r\nmodel_types: [mine]\r\ninclude: [qwen3]\r\nlet:\r\n  layers: "
      "1\r\n";
  EXPECT_EQ(work_out(text).size(), 3 + 11);
}

TEST(Recipe, RefusesAbsurdConfigs) {
  for (const char* config : {R"({"num_hidden_layers": 1e12})", R"({"num_hidden_layers": 0})",
                             R"({"hidden_size": -4})", R"({"hidden_size": 4.5})", R"({"hidden_size": "48"})",
                             R"({"hidden_size": null})", R"({"tie_word_embeddings": "false"})"}) {
    EXPECT_THROW(work_out(kHead, config), Error) << config;
  }
}

}  // namespace
}  // namespace tensorferry
