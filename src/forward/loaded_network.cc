#include "forward/loaded_network.h"

#include "core/error.h"
#include "destination/destination.h"
#include "engine/run.h"
#include "engine/spill.h"
#include "lora/merge.h"
#include "maxtext/predictions.h"
#include "store/any/locate.h"
#include "store/scratch.h"

namespace tensorferry {
namespace {

// Smaller chunks hold few layers, so decoding them again costs less than a file for each.
constexpr std::int64_t kLargeChunk = 8 * kMiB;

// MaxText compresses a device's share of all layers as one frame, and each load of weights would decode it.
void decode_frames_once(Checkpoint& checkpoint, const Tree& weights, const Resources& resources,
                        std::int64_t memory) {
  const bool is_scanned = layout_of(weights) == Layout::kScanned;
  std::set<const Source*> frames;
  std::int64_t bytes = 0;
  for (const Tensor& weight : tensors_of(weights)) {
    const Source& source = source_of(weight);
    if (source.access() != Source::Access::kCompressed ||
        source.chunk_bytes() <= (is_scanned ? kLargeChunk : memory))
      continue;
    frames.insert(&source);
    bytes += weight.bytes();
  }
  if (bytes <= memory / 2) return;
  const std::string scratch = scratch_folder(resources.scratch);
  if (const std::string lack = lack_of_space(locate(scratch), bytes, "--scratch"); !lack.empty()) {
    checkpoint.notes.push_back("its large compressed chunks are decoded many times over, which is slow: " +
                               lack);
    return;
  }
  for (Leaf& leaf : checkpoint.tree) {
    if (leaf.tensor && frames.contains(&source_of(leaf.tensor)))
      leaf.tensor = decoded_once(leaf.tensor, scratch);
  }
}

// Merges, without rounding, the named adapter or the one that the checkpoint holds. Returns the text of
// config.json if the merge changes it.
std::optional<std::string> merge_any_adapter(Checkpoint& checkpoint, const ConvertOptions& options,
                                             LoadedNetwork& loaded) {
  const lora::Content content = lora::content_of(checkpoint);
  if (content == lora::Content::kPeft || content == lora::Content::kFactors)
    throw advise(invalid("it is an adapter, not a model"), {}, "name its base, and give this with --adapter");
  const AdapterOptions& adapter = options.adapter;
  if (content == lora::Content::kNoAdapter && adapter.path.empty() && !adapter.alpha &&
      adapter.quantize.empty())
    return std::nullopt;
  lora::Merged merged = lora::merge_named(checkpoint, options);
  append(checkpoint.notes, std::move(merged.notes));
  append(checkpoint.notes, std::move(merged.warnings));
  loaded.was_rounded = true;
  return merged.config;
}

}  // namespace

LoadedNetwork load_network(Checkpoint checkpoint, const ModelOptions& options, const AdapterOptions& adapter,
                           const Resources& resources, std::int64_t memory, const Checkpoint* original) try {
  LoadedNetwork loaded{.path = checkpoint.location.path,
                       .was_rounded = ConversionRecord::read(checkpoint.provenance).rounded};
  if (const auto maxtext = unwrap_weights(checkpoint.tree))
    decode_frames_once(checkpoint, maxtext->weights, resources, memory);
  const std::optional<std::string> config = merge_any_adapter(
      checkpoint, {.dtype = "float32", .adapter = adapter, .model = options, .resources = resources}, loaded);
  ResolvedModel resolved = require_model(checkpoint, options, Prefer::kCarried, config);
  loaded.family = resolved.model.recipe().name;
  loaded.files = resolved.files;
  loaded.config = resolved.model.config();

  // The config's edits take the vocabulary size from an embedding that MaxText has truncated.
  const auto weights = load_weights(checkpoint, std::move(resolved),
                                    {.multimodal = false,
                                     .edits_config = true,
                                     .measures = true,
                                     .original = original,
                                     .resources = resources});
  require_expressed(weights->record, weights->allow);
  if (weights->naming != Naming::kHuggingFace && loaded.files.contains(kConfigFile))
    loaded.original_dtype = stated_dtype(loaded.config);
  Tree flat = flat_weights(*weights, std::nullopt, resources).tree;
  const std::vector<Mapping> mappings =
      weights->library != nullptr ? weights->model.mappings() : weights->mappings;
  cut_padding(mappings, flat);
  leave_out_predictions(flat, {});
  for (const Mapping& mapping : mappings) {
    for (const std::string& path : mapping.maxtext) {
      if (mapping.folds()) loaded.folded.insert(path.substr(path.find('/') + 1));
    }
  }
  loaded.network = std::make_unique<Network>(weights->model, flat);
  loaded.notes = std::move(checkpoint.notes);
  append(loaded.notes, weights->notes);
  if (weights->naming == Naming::kMaxText) append(loaded.notes, weights->findings.notes);
  append(loaded.notes, weights->findings.warnings);
  append(loaded.notes, weights->model.notes());
  append(loaded.notes, survey(tensors_of(flat)));
  return loaded;
} catch (const Error& error) {
  throw failure("run", checkpoint.location, error);
}

std::int64_t network_memory(const Resources& resources) {
  // The next layers and the chosen experts may be fetched at once, each with the engine's own overhead.
  const Budget budget = budget_of(resources);
  return std::max(2 * budget.buffer_bytes - budget.memory_bytes, budget.buffer_bytes / 2);
}

}  // namespace tensorferry
