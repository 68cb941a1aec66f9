// What people type: a recipe, a config.json, a memory budget, and an adapter's config or record.
#include "../unit/memory_store.h"
#include "engine/budget.h"
#include "format/model_files.h"
#include "forward/network.h"
#include "lora/merge.h"
#include "ops/convert/translate.h"
#include "recipe/catalog.h"
#include "target.h"
#include "view/views.h"

namespace tensorferry::fuzz {
namespace {

constexpr const char* kSmallConfig = R"({"model_type": "qwen3", "num_hidden_layers": 2, "hidden_size": 8,
  "intermediate_size": 12, "moe_intermediate_size": 4, "vocab_size": 16, "num_attention_heads": 2, "head_dim": 4,
  "num_key_value_heads": 1, "num_experts": 2, "num_experts_per_tok": 1, "rms_norm_eps": 1e-6, "hidden_act": "silu",
  "max_position_embeddings": 64})";

// The steps after it need no success of this one.
void try_step(const std::function<void()>& step) try { step(); } catch (const Error&) {
  return;
}

Checkpoint folder_of(const std::map<std::string, std::string>& texts) {
  Checkpoint checkpoint{.location = {std::make_shared<MemoryStore>(), "/model"}};
  for (const auto& [name, text] : texts) {
    const Location& file = checkpoint.files[name] = checkpoint.location / name;
    const std::unique_ptr<OutputFile> out = file.store->create(file.path, std::ssize(text));
    out->write(0, std::as_bytes(std::span(text)));
    out->finish();
  }
  return checkpoint;
}

// Factors of rank 2 across each rule that has matrices, and back.
void carry_factors(std::span<const Mapping> mappings) {
  for (const Mapping& mapping : mappings) {
    const Shape shape = mapping.hf_shape(0);
    if (shape.size() != 2) continue;
    FactorMap hf{{mapping.hf_name(0, 0),
                  {zeros(DType::kFloat32, {shape[0], 2}), zeros(DType::kFloat32, {shape[1], 2})}}};
    FactorMap maxtext;
    try_step([&] {
      map_factors(mapping, Naming::kHuggingFace, hf, maxtext);
      map_factors(mapping, Naming::kMaxText, maxtext, hf);
    });
  }
}

// Imports the tree that the model expects, and exports it from each layout.
void there_and_back(const ResolvedModel& resolved) {
  const BoundRecipe& model = resolved.model;
  model.check_refusals({}, Naming::kHuggingFace);
  const std::vector<Mapping> mappings = model.mappings();
  // A large model takes no other path, only longer.
  std::int64_t tensors = 0;
  for (const Mapping& mapping : mappings) tensors += mapping.members();
  if (tensors > 500) return;
  const auto weights = load_weights({.tree = expected_hf(mappings, DType::kBfloat16)}, resolved);
  const Mapped flat = flat_weights(*weights, std::nullopt, {});
  carry_factors(mappings);
  for (const Layout layout : {Layout::kScanned, Layout::kUnscanned}) {
    try_step([&] {
      const Converted there = export_maxtext(*weights, layout, std::nullopt, {});
      const Checkpoint stored{.tree = there.tree, .provenance = there.provenance};
      std::ignore = export_hf(*load_weights(stored, resolved, {.edits_config = true, .is_export = true}), {});
    });
  }
  if (std::ranges::all_of(flat.tree, [](const Leaf& leaf) { return leaf.tensor.bytes() < kMiB; }))
    try_step([&] { std::ignore = Network(model, flat.tree); });
}

const Target kRecipe("recipe", [](const std::string& bytes) {
  const auto recipe = std::make_shared<const Recipe>(parse_recipe(bytes, "mine.yaml"));
  for (const auto& [name, fields] : recipe->models)
    try_step([&, &name = name] { std::ignore = preset_config(*recipe, name); });
  const BoundRecipe model(recipe, parse_config(kSmallConfig, kConfigFile));
  try_step([&] { model.for_each_rest_tensor([](const std::string&, const Value::List&) {}); });
  there_and_back({model, kSmallConfig});
});

const Target kConfig("config", [](const std::string& bytes) {
  try_step([&] { ensure(parse_memory(bytes) > 0); });
  there_and_back(require_model(folder_of({{kConfigFile, bytes}}), {}));
});

Checkpoint peft_adapter(const std::string& config) {
  Checkpoint adapter = folder_of({{kConfigFile, kSmallConfig}, {kAdapterConfigFile, config}});
  for (const auto& [module, outputs] : {std::pair{"0.self_attn.q_proj", 8}, {"1.mlp.up_proj", 12}}) {
    const std::string name = fmt::format("base_model.model.model.layers.{}.lora_", module);
    adapter.tree.push_back({{{name + "A.weight"}}, zeros(DType::kFloat32, {2, 8})});
    adapter.tree.push_back({{{name + "B.weight"}}, zeros(DType::kFloat32, {outputs, 2})});
  }
  return adapter;
}

Checkpoint maxtext_adapter(const std::string& metadata) {
  Checkpoint adapter = folder_of({{kConfigFile, kSmallConfig}});
  adapter.format = Checkpoint::Format::kOrbax;
  adapter.step_content.metadata = metadata;
  adapter.tree = {
      {parse_path("decoder/layers/mlp/wo/kernel_lora_a/value"), zeros(DType::kFloat32, {12, 2, 2})},
      {parse_path("decoder/layers/mlp/wo/kernel_lora_b/value"), zeros(DType::kFloat32, {2, 2, 8})}};
  return adapter;
}

// A step's metadata if it starts so, and else adapter_config.json.
const Target kAdapter("adapter", [](const std::string& bytes) {
  const Checkpoint adapter = bytes.starts_with(R"({"lora")") ? maxtext_adapter(bytes) : peft_adapter(bytes);
  std::vector<std::string> notes;
  std::ignore = lora::info_of(adapter, notes);
  std::ignore = translate(adapter, {});
  Checkpoint base = folder_of({{kConfigFile, kSmallConfig}});
  base.tree = expected_hf(require_model(base, {}).model.mappings(), DType::kBfloat16);
  lora::merge_adapter(base, {adapter, {}}, {.resources = {.threads = 1}});
});

}  // namespace
}  // namespace tensorferry::fuzz
