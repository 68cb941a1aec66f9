#include "maxtext/layers.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cstring>
#include <map>
#include <numeric>
#include <random>

#include "maxtext/patterns.h"
#include "maxtext/wrapping.h"
#include "trees.h"
#include "view/gather.h"

namespace tensorferry {
namespace {

using testing::Contains;
using testing::Field;
using testing::HasSubstr;
using testing::Optional;
using Values = std::vector<std::int32_t>;

Tensor counting(const Shape& shape, std::int32_t first) {
  Values values(volume(shape));
  std::iota(values.begin(), values.end(), first);
  return literal(DType::kInt32, shape, std::as_bytes(std::span(values)));
}

// Each leaf's values, by its line of outline().
std::map<std::string, Values> contents(const Tree& tree) {
  std::map<std::string, Values> result;
  for (const Leaf& leaf : tree) {
    Values& values = result[*outline({leaf}).begin()];
    if (!leaf.tensor) continue;
    values.resize(volume(leaf.tensor.shape()));
    std::memcpy(values.data(), read_tensor(leaf.tensor).data(), leaf.tensor.bytes());
  }
  return result;
}

// Each layer has these modules, whose one value is the layer's number.
Tree flat_model(int layers, const std::vector<std::string>& modules = {"w"}) {
  Tree tree;
  for (int layer = 0; layer < layers; ++layer) {
    for (const std::string& module : modules) {
      tree.push_back({parse_path(fmt::format("decoder/layers_{}/{}", layer, module)), counting({1}, layer)});
    }
  }
  return tree;
}

using Contents = std::map<std::string, Values>;

Contents placed(const LayerPlan& plan, Layout layout = Layout::kScanned) {
  return contents(place_layers(flat_model(static_cast<int>(plan.layers)), plan, layout));
}

auto is_plan(const char* name, int layers, int cycle, int leading = 0,
             const std::vector<LayerSegment>& segments = {}) {
  return testing::AllOf(Field(&LayerPlan::pattern, pattern_named(name)), Field(&LayerPlan::layers, layers),
                        Field(&LayerPlan::cycle, cycle), Field(&LayerPlan::leading, leading),
                        Field(&LayerPlan::segments, segments));
}

FlatTree flatten(const Tree& tree) { return flatten_layers(tree, std::nullopt); }

TEST(PlaceLayers, PutsEachLayerWhereMaxTextHasIt) {
  EXPECT_EQ(placed({pattern_named("uniform"), 3}), (Contents{{"decoder/layers/w [1, 3]", {0, 1, 2}}}));
  EXPECT_EQ(placed({pattern_named("groups"), 3, 0, 1}),
            (Contents{{"decoder/dense_layers/w [1, 1]", {0}}, {"decoder/moe_layers/w [1, 2]", {1, 2}}}));
  EXPECT_EQ(placed({pattern_named("groups"), 2, 0, 1}, Layout::kUnscanned),
            (Contents{{"decoder/dense_layers_0/w [1]", {0}}, {"decoder/moe_layers_0/w [1]", {1}}}));
  EXPECT_EQ(placed({pattern_named("cycle"), 5, 2}),
            (Contents{{"decoder/layers/layers_0/w [1, 2]", {0, 2}},
                      {"decoder/layers/layers_1/w [1, 2]", {1, 3}},
                      {"decoder/layers_remainder/layers_0/w [1]", {4}}}));
  EXPECT_EQ(placed({pattern_named("halves"), 4}), (Contents{{"decoder/layers/w_local [1, 2]", {0, 2}},
                                                            {"decoder/layers/w_global [1, 2]", {1, 3}}}));
  EXPECT_EQ(placed({pattern_named("halves"), 2}, Layout::kUnscanned),
            (Contents{{"decoder/layers_0/w_local [1]", {0}}, {"decoder/layers_0/w_global [1]", {1}}}));
  EXPECT_EQ(placed({pattern_named("blocks"), 14}),
            (Contents{{"decoder/scanned_blocks/local_layers/w [1, 2, 5]", {0, 1, 2, 3, 4, 6, 7, 8, 9, 10}},
                      {"decoder/scanned_blocks/global_layer/w [1, 2]", {5, 11}},
                      {"decoder/layers_remainder/local_layers/w [1, 2]", {12, 13}}}));
  EXPECT_EQ(placed({pattern_named("hybrid"), 4}),
            (Contents{{"decoder/layers/local_layers/w [1, 1, 3]", {0, 1, 2}},
                      {"decoder/layers/global_layer/w [1, 1]", {3}}}));
  EXPECT_EQ(placed({pattern_named("hybrid"), 2}),
            (Contents{{"decoder/layers_remainder/local_layers/w [1, 2]", {0, 1}}}));
}

TEST(PlaceLayers, KeepsLeadingAndTrailingLayersOutsideTheScan) {
  const LayerPlan plan{pattern_named("unrolled"), 6, 2, 1};
  EXPECT_EQ(placed(plan), (Contents{{"decoder/layers_0/w [1]", {0}},
                                    {"decoder/scanned_blocks/layers_0/w [1, 2]", {1, 3}},
                                    {"decoder/scanned_blocks/layers_1/w [1, 2]", {2, 4}},
                                    {"decoder/layers_5/w [1]", {5}}}));
  const FlatTree flat = flatten(place_layers(flat_model(6), plan, Layout::kScanned));
  EXPECT_EQ(contents(flat.tree), contents(flat_model(6)));
  EXPECT_THAT(flat.plan, Optional(is_plan("unrolled", 6, 2, 1)));
}

TEST(PlaceLayers, StacksEachSegmentOnItsOwn) {
  const LayerPlan plan{pattern_named("segments"), 7, 0, 0, {{3, 1}, {2, 2}}};
  EXPECT_EQ(placed(plan), (Contents{{"decoder/segments_0/layers_0/w [1, 3]", {0, 1, 2}},
                                    {"decoder/segments_1/layers_0/w [1, 2]", {3, 5}},
                                    {"decoder/segments_1/layers_1/w [1, 2]", {4, 6}}}));
  const FlatTree flat = flatten(place_layers(flat_model(7), plan, Layout::kScanned));
  EXPECT_EQ(contents(flat.tree), contents(flat_model(7)));
  EXPECT_THAT(flat.plan, Optional(is_plan("segments", 7, 0, 0, plan.segments)));
  const Tree adapter{leaf_at("decoder/segments_1/layers_1/lora_a", {5, 2})};
  EXPECT_EQ(outline(flatten_layers(adapter, plan).tree),
            (Outline{"decoder/layers_4/lora_a [5]", "decoder/layers_6/lora_a [5]"}));
  EXPECT_THAT(error_of([&] { return flatten(adapter); }), HasSubstr("nothing of segment 0"));
}

TEST(PlaceLayers, WritesTheTreesOfM3) {
  for (const Layout layout : {Layout::kScanned, Layout::kUnscanned}) {
    EXPECT_EQ(placed({pattern_named("m3_stack"), 3}, layout), (Contents{{"layers/w [3, 1]", {0, 1, 2}}}));
    EXPECT_EQ(placed({pattern_named("m3_slots"), 6, 2, 1}, layout),
              (Contents{{"prefix_layers/0/w [1]", {0}},
                        {"super_block/slot_0/w [2, 1]", {1, 3}},
                        {"super_block/slot_1/w [2, 1]", {2, 4}},
                        {"suffix_layers/0/w [1]", {5}}}));
  }
  Tree flat = flat_model(4);
  flat.push_back({parse_path("decoder/layers_1/ple/w"), counting({1}, 9)});
  const Tree scanned = place_layers(flat, {pattern_named("m3_cycles"), 4, 2}, Layout::kScanned);
  EXPECT_EQ(contents(scanned), (Contents{{"decoder/cycles/gdn_0/w [2, 1]", {0, 2}},
                                         {"decoder/cycles/qsa_1/w [2, 1]", {1, 3}},
                                         {"decoder/ple/w [1]", {9}}}));
  EXPECT_EQ(contents(flatten_layers(scanned, LayerPlan{pattern_named("m3_cycles"), 4, 2}).tree),
            contents(flat));
}

TEST(FlattenLayers, TakesATreeWithNoDecoderOnlyByItsMarks) {
  Tree tree = tree_of({{"params/layers/self_attn/q_proj/kernel", {2, 3, 3}}});
  EXPECT_FALSE(flatten(tree).layout);
  EXPECT_FALSE(holds_maxtext_model(tree));
  tree.push_back(leaf_at("params/layers/block_sparse_moe/router/weight", {2, 3, 4}));
  EXPECT_THAT(flatten(tree).plan, Optional(is_plan("m3_stack", 2, 0)));
  EXPECT_TRUE(holds_maxtext_model(tree));
  EXPECT_TRUE(holds_maxtext_model({leaf_at("layers/self_attn/q_proj/kernel_lora_a/value", {2, 3, 1})}));
}

TEST(FlattenLayers, CanPutLayersBackAsTheyWereFound) {
  for (const Tree& tree : {tree_of({{"decoder/layers/layers/0/w", {3}}, {"decoder/layers/layers/1/w", {3}}}),
                           tree_of({{"decoder/layers/wi", {2, 4, 5}}, {"decoder/layers/wo", {2, 5, 4}}}),
                           tree_of({{"decoder/scanned_blocks/layers_0/layer_scalar", {3, 1}}})}) {
    const FlatTree flat = flatten(tree);
    EXPECT_EQ(outline(place_layers(flat.tree, flat.as_found, flat.layout.value_or(Layout::kScanned))),
              outline(tree));
  }
}

TEST(PlaceLayers, StacksVariablesOnAxisZero) {
  Tree flat;
  for (const char* layer : {"0", "1", "2"}) {
    for (const char* name :
         {"mu/decoder/layers_{}/GptOssMlp/gate/bias", "MoEBiasVar/decoder/layers_{}/gate/bias",
          "decoder/layers_{}/rngs/key", "decoder/layers_{}/cached_prefill_key"}) {
      flat.push_back(leaf_at(fmt::format(fmt::runtime(name), layer), {4}));
    }
  }
  EXPECT_EQ(
      outline(place_layers(flat, {pattern_named("uniform"), 3}, Layout::kScanned)),
      (Outline{"mu/decoder/layers/GptOssMlp/gate/bias [4, 3]", "MoEBiasVar/decoder/layers/gate/bias [3, 4]",
               "decoder/layers/rngs/key [3, 4]", "decoder/layers/cached_prefill_key [3, 4]"}));
}

TEST(PlaceLayers, RefusesWhatMaxTextCannotScan) {
  const auto refusal = [](const Tree& flat, const LayerPlan& plan) {
    return error_of([&] { return place_layers(flat, plan, Layout::kScanned); });
  };
  Tree uneven = flat_model(2);
  uneven[1].tensor = counting({3}, 0);
  EXPECT_THAT(refusal(uneven, {pattern_named("uniform"), 2}),
              HasSubstr("layer 0 has int32[1], but layer 1 has int32[3]"));
  EXPECT_THAT(refusal(flat_model(2), {pattern_named("uniform"), 3}), HasSubstr("only 2 of its 3 layers"));
  EXPECT_THAT(refusal(flat_model(3), {pattern_named("halves"), 3}), HasSubstr("layers_2/w has no place"));
  EXPECT_THAT(refusal(flat_model(3, {"GptOssAttention"}), {pattern_named("cycle"), 3, 2}),
              HasSubstr("whole blocks of 2"));
  EXPECT_THAT(refusal(flat_model(3), {pattern_named("cycle"), 3}), HasSubstr("--model or --config"));
  EXPECT_THAT(error_of([] { return pattern_named("spiral"); }), HasSubstr("uniform, groups"));
}

TEST(FlattenLayers, ReadsOlderNamings) {
  const std::map<std::string, std::string> namings{
      {"layers/layers/1/w", "layers_1/w"}, {"layers/1/w", "layers_1/w"},
      {"layers.1/w", "layers_1/w"},        {"dense_layer_1/w", "layers_1/w"},
      {"moe_layer_0/w", "layers_0/w"},     {"dense_layers/1/w", "layers_1/w"},
      {"layers/1/w_global", "layers_3/w"}};
  for (const auto& [old, today] : namings) {
    const FlatTree flat = flatten({leaf_at("decoder/" + old)});
    EXPECT_EQ(outline(flat.tree), Outline{"decoder/" + today + " [2]"});
    EXPECT_EQ(flat.layout, Layout::kUnscanned);
    EXPECT_THAT(old, testing::StartsWith(flat.old_naming + "/"));
  }
}

TEST(FlattenLayers, ReadsGemma4BlocksOfSixLayers) {
  const Tree model = flat_model(13, {"layer_scalar"});
  for (const char* root : {"layers", "scanned_blocks"}) {
    Tree old = place_layers(model, {pattern_named("cycle"), 13, 6}, Layout::kScanned);
    for (Leaf& leaf : old) {
      if (leaf.path[1].text == "layers") leaf.path[1].text = root;
    }
    const FlatTree flat = flatten(old);
    EXPECT_EQ(contents(flat.tree), contents(model));
    EXPECT_THAT(flat.plan, Optional(is_plan("blocks", 13, 6)));
    EXPECT_EQ(flat.old_naming, root + std::string("/layers_0"));
  }
}

TEST(FlattenLayers, TellsTheSchemeOnlyWhereTheTreeDoes) {
  EXPECT_THAT(flatten(flat_model(4, {"GptOssAttention"})).plan, Optional(is_plan("cycle", 4, 2)));
  EXPECT_THAT(flatten(flat_model(7, {"pre_ffw_norm", "a/query_norm"})).plan,
              Optional(is_plan("cycle", 7, 6)));
  EXPECT_FALSE(flatten(flat_model(6, {"layer_scalar", "per_layer_input_gate"})).plan);
  const Tree adapter = flat_model(4, {"mlp/kernel_lora_a"});
  EXPECT_FALSE(flatten(adapter).plan);
  EXPECT_THAT(flatten_layers(adapter, LayerPlan{pattern_named("hybrid"), 9}).plan,
              Optional(is_plan("hybrid", 9, 4)));
  EXPECT_FALSE(flatten(tree_of({{"decoder/decoder_norm/scale", {2}}})).layout);
}

TEST(FlattenLayers, NumbersAnAdapterByTheKnownPlan) {
  const auto flat = [](const std::string& name, const Shape& shape, const LayerPlan& known) {
    return outline(flatten_layers({leaf_at("decoder/" + name, shape)}, known).tree);
  };
  EXPECT_EQ(flat("moe_layers_0/lora_a", {2}, {pattern_named("groups"), 4, 0, 3}),
            Outline{"decoder/layers_3/lora_a [2]"});
  EXPECT_EQ(flat("layers_remainder/layers_0/lora_a", {2}, {pattern_named("cycle"), 7, 6}),
            Outline{"decoder/layers_6/lora_a [2]"});
  EXPECT_EQ(flat("layers/layers_1/lora_a", {5, 2}, {pattern_named("cycle"), 8, 4}),
            (Outline{"decoder/layers_1/lora_a [5]", "decoder/layers_5/lora_a [5]"}));
  EXPECT_THAT(flatten(tree_of({{"decoder/layers/layers_1/lora_a", {5, 2}}})).notes,
              Contains(HasSubstr("taken to have 2 layers")));
}

TEST(FlattenLayers, ReadsBlocksOfAnotherLength) {
  const Tree model = flat_model(8);
  const FlatTree flat = flatten_layers(place_layers(model, {pattern_named("cycle"), 8, 4}, Layout::kScanned),
                                       LayerPlan{pattern_named("cycle"), 8, 2});
  EXPECT_EQ(contents(flat.tree), contents(model));
  EXPECT_THAT(flat.plan, Optional(is_plan("cycle", 8, 2)));
  EXPECT_EQ(flat.odd_stacking, "its blocks have 4 layers, and the model's have 2");
}

TEST(FlattenLayers, TellsTheLayerAxisByShape) {
  const std::string bias = "DeepSeekMoeBlock_0/gate/bias";
  for (const Shape& shape : {Shape{1, 7}, Shape{7, 1}}) {
    EXPECT_EQ(
        outline(
            flatten(tree_of({{"decoder/moe_layers/w", {4, 1}}, {"decoder/moe_layers/" + bias, shape}})).tree),
        (Outline{"decoder/layers_0/w [4]", "decoder/layers_0/" + bias + " [7]"}));
  }
  const FlatTree first =
      flatten(tree_of({{"decoder/layers/wi", {1, 4, 5}}, {"decoder/layers/wo", {1, 5, 4}}}));
  EXPECT_EQ(outline(first.tree), (Outline{"decoder/layers_0/wi [4, 5]", "decoder/layers_0/wo [5, 4]"}));
  EXPECT_THAT(first.notes, Contains(HasSubstr("param_scan_axis=0")));
}

TEST(FlattenLayers, RefusesWhatItCannotNumber) {
  const auto refusal = [](const Tree& tree) { return error_of([&] { return flatten(tree); }); };
  EXPECT_THAT(refusal({leaf_at("decoder/pipeline_module/layers/w")}), HasSubstr("pipeline parallelism"));
  EXPECT_THAT(refusal({leaf_at("decoder/layers/w"), leaf_at("decoder/layers_0/w")}),
              HasSubstr("layers, layers_#"));
  EXPECT_THAT(refusal({leaf_at("decoder/layers/0/w"), leaf_at("decoder/layers_0/w")}), HasSubstr("twice"));
  EXPECT_THAT(refusal({leaf_at("decoder/layers_99999999999/w")}), HasSubstr("limit"));
  EXPECT_THAT(refusal({leaf_at("decoder/layers/w", {0, 1'000'000'000})}), HasSubstr("1 to 10000 layers"));
  EXPECT_THAT(refusal({leaf_at("decoder/layers/w", {})}), HasSubstr("need an axis"));
  EXPECT_THAT(
      refusal(tree_of(
          {{"decoder/layers/a", {4, 3}}, {"decoder/layers/b", {5, 3}}, {"decoder/layers/c", {4, 2}}})),
      HasSubstr("decoder/layers/c is bfloat16[4, 2]"));
}

// Weights, moments, RNG state and empty leaves, with ranks from 0 and sizes that collide with layer counts.
Tree random_state(const LayerPlan& plan, std::mt19937& random) {
  Tree tree{{parse_path("step"), counting({}, -1)}};
  for (const char* name :
       {"params/params/decoder/layers_{}/mlp/kernel", "params/params/decoder/layers_{}/norm/scale",
        "opt_state/0/mu/params/decoder/layers_{}/mlp/kernel",
        "nnx_aux/model/decoder/layers_{}/mlp/rngs/key"}) {
    Shape shape(random() % 4);
    for (std::int64_t& size : shape) size = 1 + static_cast<std::int64_t>(random() % 4);
    for (int layer = 0; layer < plan.layers; ++layer) {
      tree.push_back({parse_path(fmt::format(fmt::runtime(name), layer)),
                      counting(shape, 100 * static_cast<int>(tree.size()))});
    }
  }
  for (int layer = 0; layer < plan.layers; ++layer) {
    tree.push_back(
        {parse_path(fmt::format("opt_state/1/decoder/layers_{}/mlp/masked", layer)), {}, Leaf::Kind::kNone});
  }
  return tree;
}

TEST(Layers, AnyChainOfLayoutsGivesTheSameValues) {
  const std::vector<SharedPattern>& patterns = layer_catalog().patterns;
  for (unsigned seed = 0; seed < 220; ++seed) {
    std::mt19937 random(seed);
    const auto up_to = [&](std::int64_t most) { return static_cast<std::int64_t>(random() % (most + 1)); };
    LayerPlan plan{patterns[seed % patterns.size()], 1 + up_to(13), 2 + up_to(4)};
    const std::string& name = plan.pattern->name;
    if (name == "halves") plan = {plan.pattern, 2 * plan.cycle};
    if (name == "m3_cycles") plan.layers = plan.cycle * (1 + up_to(2));
    plan.leading = up_to(plan.layers);
    if (name == "segments") {
      plan.segments = {{plan.layers, 1}, {2, plan.cycle}};
      plan.layers += 2 * plan.cycle;
    }
    const bool is_one_tree =
        plan.pattern->unscanned.empty() || (name == "unrolled" && plan.layers - plan.leading < plan.cycle);
    SCOPED_TRACE(fmt::format("seed {}: {} with {} layers", seed, name, plan.layers));
    Tree tree = random_state(plan, random);
    const Contents original = contents(tree);
    for (int link = 0; link < 3; ++link) {
      const Layout layout = up_to(2) == 0 ? Layout::kUnscanned : Layout::kScanned;
      FlatTree flat = flatten_layers(place_layers(tree, plan, layout), plan);
      ASSERT_TRUE(is_one_tree ? flat.layout.has_value() : flat.layout == layout);
      ASSERT_THAT(flat.plan, Optional(Field(&LayerPlan::layers, plan.layers)));
      tree = std::move(flat.tree);
    }
    ASSERT_EQ(contents(tree), original);
  }
}

TEST(Layers, RngStateOfOnlyOneLayerIsNotStacked) {
  Tree flat = flat_model(2);
  flat.push_back(leaf_at("decoder/layers_0/attention/rngs/key"));
  const Tree scanned = place_layers(flat, {pattern_named("uniform"), 2}, Layout::kScanned);
  EXPECT_EQ(outline(scanned),
            (Outline{"decoder/layers/w [1, 2]", "decoder/layers_0/attention/rngs/key [2]"}));
  EXPECT_EQ(outline(flatten(scanned).tree), outline(flat));
}

TEST(Layers, SharedRngStateSurvivesARoundTrip) {
  for (const char* weight : {"layers/w_local", "layers/layers_0/w"}) {
    Tree scanned = tree_of({{std::string("decoder/") + weight, {3, 2}}, {"decoder/layers/rngs/key", {2, 4}}});
    if (weight == std::string("layers/w_local"))
      scanned.push_back(leaf_at("decoder/layers/w_global", {3, 2}));
    const FlatTree flat = flatten(scanned);
    const LayerPlan plan = flat.plan.value_or(LayerPlan{});
    const Tree unscanned = place_layers(flat.tree, plan, Layout::kUnscanned);
    EXPECT_EQ(outline(place_layers(flatten_layers(unscanned, plan).tree, plan, Layout::kScanned)),
              outline(scanned));
  }
}

}  // namespace
}  // namespace tensorferry
