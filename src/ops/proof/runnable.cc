#include "ops/proof/runnable.h"

#include "core/error.h"
#include "core/text.h"
#include "engine/run.h"
#include "engine/spill.h"
#include "format/model_files.h"
#include "match/match.h"
#include "ops/convert/destination.h"
#include "ops/lora/adapter.h"
#include "ops/translate/exchange.h"
#include "recipe/config.h"
#include "store/scratch.h"

namespace tensorferry {
namespace {

// Smaller chunks hold few layers, so decoding them again costs less than a file for each.
constexpr std::int64_t kLargeChunk = 8 * kMiB;

// MaxText compresses a device's share of all layers as one frame, and each load of weights would decode it.
void decode_frames_once(Checkpoint& checkpoint, const Resources& resources, std::int64_t memory) {
  const std::optional<Unwrapped> maxtext = unwrap_weights(checkpoint.tree);
  if (!maxtext) return;
  const bool is_scanned = layout_of(maxtext->weights) == Layout::kScanned;
  std::set<const Source*> frames;
  std::int64_t bytes = 0;
  for (const Tensor& weight : tensors_of(maxtext->weights)) {
    const Source& source = source_of(weight);
    const std::int64_t chunk_bytes = volume(source.grid().cell) * size_of(source.dtype());
    if (source.access() != Source::Access::kCompressed || chunk_bytes <= (is_scanned ? kLargeChunk : memory))
      continue;
    frames.insert(&source);
    bytes += weight.bytes();
  }
  if (bytes <= memory / 2) return;
  const std::string scratch = scratch_folder(resources.scratch);
  if (const std::string lack = lack_of_room(locate(scratch), bytes, "--scratch"); !lack.empty()) {
    checkpoint.notes.push_back("its large compressed chunks are decoded many times over, which is slow: " +
                               lack);
    return;
  }
  for (Leaf& leaf : checkpoint.tree) {
    if (leaf.tensor && frames.contains(&source_of(leaf.tensor)))
      leaf.tensor = decoded_once(leaf.tensor, scratch);
  }
}

// The checkpoint as it would be once converted to MaxText, with any adapter merged and nothing rounded.
// Returns the text of config.json, if the adapter changes that.
std::optional<std::string> to_maxtext(Checkpoint& checkpoint, const ModelOptions& model,
                                      const AdapterOptions& adapter) {
  ConvertOptions options{.to = Target::kMaxText, .layout = Layout::kUnscanned, .params_only = true};
  options.adapter = adapter;
  options.model = model;
  if (!adapter.path.empty()) options.dtype = name_of(DType::kFloat32);
  Translation translation = translate(checkpoint, options, "run");
  checkpoint.tree = std::move(translation.tree);
  checkpoint.provenance = std::move(translation.provenance);
  // The others are about how a conversion would store the weights.
  if (!adapter.path.empty()) append(checkpoint.notes, std::move(translation.notes));
  return translation.config;
}

}  // namespace

Runnable make_runnable(Checkpoint checkpoint, const ModelOptions& options, const AdapterOptions& adapter,
                       const Resources& resources, std::int64_t memory) {
  const bool is_maxtext = unwrap_weights(checkpoint.tree).has_value();
  if (const lora::Content content = lora::content_of(checkpoint);
      content == lora::Content::kPeft || content == lora::Content::kFactors) {
    throw advise(invalid("{} is an adapter, not a model", checkpoint.location.shown()), {},
                 "name its base, and give this with --adapter");
  }
  decode_frames_once(checkpoint, resources, memory);
  const bool has_adapter = !adapter.path.empty() || adapter.alpha || !adapter.quantize.empty();
  const auto config = !is_maxtext || has_adapter ? to_maxtext(checkpoint, options, adapter) : std::nullopt;
  try {
    Resolved resolved = require_model(checkpoint, options, Prefer::kCarried, config);
    Model& model = resolved.model;
    Runnable runnable{checkpoint.location.path, model.recipe().name, {}, resolved.files, model.config()};
    if (is_maxtext && resolved.files.contains(kConfigFile))
      runnable.original_dtype = stated_dtype(model.config());

    runnable.is_reworked = checkpoint.provenance.contains("rounded");

    Translation sifted;
    sift_maxtext(*unwrap_weights(checkpoint.tree), Record::read(checkpoint.provenance), model, sifted);
    std::erase_if(sifted.tree, [](const Leaf& leaf) {
      return leaf.path.size() > 1 && leaf.path[1].text == "vision_encoder";
    });
    model.scope().set("multimodal", false);
    Tree flat = flatten_layers(std::move(sifted.tree), model.plan()).tree;
    model.look_at(flat);
    model.prepare_export();  // It takes the size of the vocabulary from an embedding that MaxText has cut.
    const std::vector<Mapping> mappings = model.mappings();
    require_match(flat, expected_maxtext(mappings, nominal_dtype(model)), kMismatchSubject);
    cut_padding(mappings, flat);
    for (const Mapping& mapping : mappings) {
      for (const std::string& path : mapping.maxtext) {
        if (mapping.folds()) runnable.folded.insert(path.substr(path.find('/') + 1));
      }
    }

    runnable.network = std::make_unique<Network>(model, flat);
    runnable.notes = std::move(checkpoint.notes);
    append(runnable.notes, std::move(resolved.notes));
    append(runnable.notes, model.said(model.recipe().notes));
    append(runnable.notes, survey(tensors_of(flat)));
    return runnable;
  } catch (const Error& error) {
    throw about("cannot run " + checkpoint.location.shown(), error);
  }
}

std::int64_t network_memory(const Resources& resources) {
  // The next layers and the chosen experts may be fetched at once, each with the engine's own overhead.
  const Budget budget = budget_of(resources);
  return std::max(2 * budget.buffer_bytes - budget.memory_bytes, budget.buffer_bytes / 2);
}

}  // namespace tensorferry
