// translate() on trees of zeros, which cost nothing at any size. The tests in Python judge the values.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "core/error.h"
#include "ops/check/against.h"
#include "ops/convert/translate.h"
#include "recipe/bound_recipe.h"
#include "recipe/catalog.h"
#include "store/any/locate.h"
#include "tensorferry/recipes.h"
#include "view/views.h"

namespace tensorferry {
namespace {

using testing::Contains;
using testing::Field;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::ThrowsMessage;

class Translate : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::string write(const std::string& text) {
    std::filesystem::create_directories(folder_);
    std::string path = folder_ + "/" + std::to_string(++files_);
    std::ofstream(path) << text;
    return path;
  }

  // A Hugging Face model of a published size, with `changes` to its config.
  Checkpoint model(const std::string& name, const std::string& changes = R"({"use_cache": true})") {
    const auto recipe = recipe_of_model(name);
    const Value config = preset_config(*recipe, name).merged(parse_json(changes));
    return {.format = Checkpoint::Format::kHuggingFace,
            .location = locate("source"),
            .tree = expected_hf(BoundRecipe(recipe, config).mappings(), DType::kBfloat16),
            .files = {{"config.json", locate(write(config.json() + "  \n"))}}};
  }

  static Checkpoint saved(const Converted& translation) {
    return {.location = locate("saved"),
            .tree = translation.tree,
            .files = translation.files,
            .provenance = translation.provenance};
  }

  static Tensor& tensor(Tree& tree, const std::string& name) {
    const auto leaf = std::ranges::find(tree, parse_path(name), &Leaf::path);
    return leaf != tree.end() ? leaf->tensor : tree.emplace_back(Leaf{parse_path(name), {}}).tensor;
  }

 private:
  std::string folder_ = fmt::format("{}/recipes-{}", testing::TempDir(), getpid());
  int files_ = 0;
};

std::map<std::string, std::string> types(const Tree& tree) {
  std::map<std::string, std::string> result;
  for (const Leaf& leaf : tree)
    result[join(leaf.path)] = format_type(leaf.tensor.dtype(), leaf.tensor.shape());
  return result;
}

TEST_F(Translate, EveryNamedModelGoesThereAndBack) {
  for (const RecipeInfo& recipe : list_recipes()) {
    EXPECT_THAT(recipe_text(recipe.name), HasSubstr("name: " + recipe.name));
    for (const std::string& name : recipe.models) {
      SCOPED_TRACE(name);
      Checkpoint source = model(name);
      BoundRecipe whole(recipe_of_model(name), preset_config(*recipe_of_model(name), name));
      whole.set_multimodal(whole.has_tower());
      if (whole.has_tower()) source.tree = expected_hf(whole.mappings(), DType::kBfloat16);
      const Converted there = translate(source, {.multimodal = whole.has_tower()});
      EXPECT_THAT(there.warnings, IsEmpty());
      Checkpoint bare = saved(there);
      bare.files.clear();
      Tree back = translate(bare, {.model = {.model = name}}).tree;
      // An export also writes the integer constants that a recipe computes.
      std::erase_if(back, [](const Leaf& leaf) {
        return leaf.tensor.dtype() == DType::kInt64 && leaf.tensor.rank() == 1;
      });
      std::vector<std::pair<std::string, std::string>> odd;
      std::ranges::set_symmetric_difference(types(back), types(source.tree), std::back_inserter(odd));
      EXPECT_THAT(odd, IsEmpty());
    }
  }
}

TEST_F(Translate, FoldedTensorsAreFloat32AndOddDTypesReturn) {
  Checkpoint source = model("gemma2-2b");
  tensor(source.tree, "model.norm.weight") = zeros(DType::kFloat32, {2304});
  tensor(source.tree, "model.layers.2.mlp.up_proj.weight") = zeros(DType::kFloat16, {9216, 2304});
  Converted there = translate(source, {});
  EXPECT_EQ(tensor(there.tree, "params/params/token_embedder/embedding").dtype(), DType::kFloat32);
  EXPECT_EQ(tensor(there.tree, "params/params/decoder/layers/mlp_local/wo/kernel").dtype(), DType::kBfloat16);
  const Converted back = translate(saved(there), {});
  EXPECT_EQ(types(back.tree), types(source.tree));
  EXPECT_EQ(back.config, source.files.at("config.json").read(kMiB));
}

TEST_F(Translate, ACastChangesTheConfigButNoPinnedTensor) {
  const Checkpoint source = model("deepseek3-671b", R"({"num_hidden_layers": 4})");
  const std::string bias = "model.layers.3.mlp.gate.e_score_correction_bias";
  Converted back = translate(saved(translate(source, {.dtype = "float16"})), {});
  EXPECT_EQ(parse_json(*back.config)["torch_dtype"], Value("float16"));
  EXPECT_EQ(tensor(back.tree, bias).dtype(), DType::kFloat32);
  Converted kept = translate(source, {.to = Target::kOrbax, .dtype = "float16"});
  EXPECT_EQ(tensor(kept.tree, bias).dtype(), DType::kFloat32);
  EXPECT_EQ(tensor(kept.tree, "lm_head.weight").dtype(), DType::kFloat16);
}

TEST_F(Translate, PaddingPastTheVocabularyIsCutAndListed) {
  Checkpoint padded = saved(translate(model("gemma2-2b"), {.dtype = "bfloat16"}));
  tensor(padded.tree, "params/params/token_embedder/embedding") = zeros(DType::kBfloat16, {256128, 2304});
  Converted back = translate(padded, {});
  EXPECT_EQ(tensor(back.tree, "model.embed_tokens.weight").shape(), (Shape{256000, 2304}));
  EXPECT_THAT(back.left_out, Contains(Field(&LeftOut::name, HasSubstr("[256000:256128]"))));
  EXPECT_THAT(back.notes, Contains(HasSubstr("rounded")));
}

TEST_F(Translate, AStoredHeadOfATiedModelMustBeACopy) {
  Checkpoint source = model("qwen3-0.6b", R"({"vocab_size": 2, "hidden_size": 1})");
  tensor(source.tree, "lm_head.weight") = zeros(DType::kBfloat16, {2, 1});
  EXPECT_EQ(types(translate(saved(translate(source, {})), {}).tree), types(source.tree));
  Checkpoint head_only = source;
  std::erase_if(head_only.tree,
                [](const Leaf& leaf) { return join(leaf.path) == "model.embed_tokens.weight"; });
  EXPECT_THAT(translate(head_only, {}).notes, Contains(HasSubstr("stands in")));
  const std::array<std::uint16_t, 2> bits{0, 0x3f80};
  tensor(source.tree, "lm_head.weight") = literal(DType::kBfloat16, {2, 1}, std::as_bytes(std::span(bits)));
  EXPECT_THAT([&] { return translate(source, {}); }, ThrowsMessage<Error>(HasSubstr("tie_word_embeddings")));
}

TEST_F(Translate, TheRotaryOrderingIsRecordedOrAskedFor) {
  Checkpoint there = saved(translate(model("llama3.1-8b"), {}));
  EXPECT_EQ(translate(there, {}).to, Target::kHuggingFace);
  EXPECT_THROW(static_cast<void>(translate(there, {.model = {.model = "llama3-8b"}})), Error);
  there.provenance.clear();
  EXPECT_THAT([&] { return translate(there, {}); }, ThrowsMessage<Error>(HasSubstr("pass --model")));
}

TEST_F(Translate, WhatMaxTextCannotExpressIsAnArgumentOfTheLauncher) {
  const std::vector<std::array<const char*, 3>> cases = {
      {"llama3.1-8b", R"({"rope_scaling": {"factor": 32.0}})", "rope.factor=32"},
      {"llama2-7b", R"({"rope_scaling": {"type": "dynamic", "factor": 2.0}})", "rope.rope_type=dynamic"},
      {"mistral-7b", R"({"sliding_window": 4096})", "sliding_layers=all"},
      {"qwen3-30b-a3b", R"({"norm_topk_prob": false})", "norm_topk_prob=false"},
      {"olmo3-7b-pt", R"({"rope_scaling": {"rope_type": "yarn", "factor": 8.0}})",
       "local_rope.rope_type=default"},
      {"gemma3-4b", R"({"text_config": {"query_pre_attn_scalar": 64}})", "query_scale=2"},
      {"deepseek2-236b", R"({"n_group": 8})", "expert_groups.kept=3"},
  };
  for (const auto& [name, changes, argument] : cases) {
    const Converted there = translate(model(name, changes), {});
    EXPECT_THAT(there.maxtext_args, Contains(std::string("tensorferry.") + argument)) << changes;
    EXPECT_THAT(there.warnings, IsEmpty());
  }
}

TEST_F(Translate, NoTensorVanishes) {
  Checkpoint source = model("deepseek3-671b", R"({"num_hidden_layers": 4})");
  tensor(source.tree, "model.layers.4.input_layernorm.weight") = zeros(DType::kBfloat16, {7168});
  EXPECT_THAT([&] { return translate(source, {}); }, ThrowsMessage<Error>(HasSubstr("model.layers.4")));
  tensor(source.tree, "model.layers.4.enorm.weight") = zeros(DType::kBfloat16, {7168});
  const Converted there = translate(source, {});
  EXPECT_EQ(there.left_out.size(), 2);

  Checkpoint adapted = saved(there);
  tensor(adapted.tree, "params/params/decoder/dense_layers/mlp/wo/kernel_lora_a") =
      zeros(DType::kFloat32, {8, 3, 2});
  EXPECT_THAT([&] { return translate(adapted, {}); }, ThrowsMessage<Error>(HasSubstr("LoRA")));
}

TEST_F(Translate, APackedWeightNeedsItsScales) {
  Checkpoint source = model(
      "qwen3-0.6b", R"({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})");
  const std::string name = "model.layers.0.mlp.up_proj.weight";
  tensor(source.tree, name) = zeros(DType::kFloat8E4m3fn, {3072, 1024});
  EXPECT_THAT([&] { return translate(source, {}); }, ThrowsMessage<Error>(HasSubstr(name + "_scale_inv")));
  tensor(source.tree, name + "_scale") = zeros(DType::kFloat32, {24, 8});
  EXPECT_THAT(*translate(saved(translate(source, {})), {}).config, Not(HasSubstr("quantization_config")));
  Converted kept = translate(source, {.to = Target::kSafetensors, .dtype = "float16"});
  EXPECT_EQ(tensor(kept.tree, name + "_scale").dtype(), DType::kFloat32);

  const Checkpoint other = model("qwen3-0.6b", R"({"quantization_config": {"quant_method": "awq"}})");
  EXPECT_THAT([&] { return translate(other, {}); }, ThrowsMessage<Error>(HasSubstr("awq")));
}

TEST_F(Translate, APackedModelIsCheckedAgainstAName) {
  Checkpoint source = model(
      "qwen3-0.6b", R"({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})");
  tensor(source.tree, "model.layers.0.mlp.up_proj.weight") = zeros(DType::kFloat8E4m3fn, {3072, 1024});
  tensor(source.tree, "model.layers.0.mlp.up_proj.weight_scale_inv") = zeros(DType::kFloat32, {24, 8});
  const CheckReport verdict = check_against(source, "packed", "qwen3-0.6b", std::nullopt, {});
  EXPECT_TRUE(verdict.ok) << verdict.diagnosis;
}

TEST_F(Translate, AUsersRecipeTravelsWithTheCheckpoint) {
  const Checkpoint source = model("qwen3-0.6b", R"({"model_type": "mine"})");
  EXPECT_THAT([&] { return translate(source, {}); }, ThrowsMessage<Error>(HasSubstr("--recipe")));
  const std::string recipe = write("version: 1\nname: mine\nmodel_types: [mine]\ninclude: [qwen3]\n");
  const Converted back = translate(saved(translate(source, {.model = {.recipe = recipe}})), {});
  EXPECT_EQ(back.family, "mine");
  EXPECT_THAT(back.warnings, IsEmpty());
}

TEST(Recipes, AnUnknownNameGetsNearMatches) {
  EXPECT_THAT([] { return recipe_text("lama"); }, ThrowsMessage<Error>(HasSubstr("did you mean llama")));
  EXPECT_THAT([] { return recipe_of_model("qwen3-0.6"); }, ThrowsMessage<Error>(HasSubstr("qwen3-0.6b")));
}

}  // namespace
}  // namespace tensorferry
