#include "ops/convert/output.h"

#include <algorithm>

#include "core/error.h"
#include "core/lists.h"
#include "core/parallel.h"
#include "format/limits.h"
#include "format/model_files.h"
#include "format/orbax/writer.h"
#include "format/safetensors/reader.h"
#include "format/safetensors/writer.h"
#include "ops/lora/settings.h"

namespace tensorferry {
namespace {

Output orbax_output(const Translation& translation, const Location& destination,
                    const OrbaxOptions& options) {
  orbax::Placement placement;
  if (translation.to == Target::kMaxText) placement = {"0", "items"};
  Value::Map metadata;
  if (const auto record = translation.provenance.find(lora::kRecord); record != translation.provenance.end())
    metadata[lora::kRecord] = parse_json(record->second);
  placement.content = {orbax::with_layout(Value(metadata).json(), translation.layout)};
  return {orbax::make_writer(translation.tree, destination.traits(), options, placement),
          placement.item.empty() ? destination : destination / placement.step / placement.item,
          placement.item_prefix() + kCarriedFolder + "/"};
}

Output safetensors_output(Translation& translation, const Location& destination, bool is_file,
                          const OrbaxOptions& options) {
  if (options != OrbaxOptions())
    throw invalid("--compress, --zarr and --no-ocdbt are for Orbax output, and this is safetensors");
  if (translation.to == Target::kPeft) {
    if (is_file) throw invalid("a PEFT adapter is a folder, since its config lies beside its weights");
    return {safetensors::make_writer(translation.tree, destination.traits(), safetensors::kAdapterFile),
            destination, ""};
  }
  bool is_nested = false;
  for (const Leaf& leaf : translation.tree) {
    is_nested = is_nested || leaf.path.size() > 1;
    if (!leaf.tensor) translation.left_out.push_back({join(leaf.path), "safetensors holds only arrays"});
  }
  std::erase_if(translation.tree, [](const Leaf& leaf) { return !leaf.tensor; });
  Output output{safetensors::make_writer(translation.tree, destination.traits(),
                                         is_file ? destination.resolved().name() : ""),
                destination};
  if (!is_file) {
    output.files_prefix = is_nested ? std::string(kCarriedFolder) + "/" : "";
  } else if (!translation.files.empty()) {
    translation.notes.emplace_back(
        "one file has no place for the config and tokenizer: write a folder to carry them");
  }
  return output;
}

}  // namespace

Output make_output(Translation& translation, const Location& destination, bool is_file,
                   const OrbaxOptions& options) {
  // A writer lists its units first, and a few bytes of metadata can declare any size.
  Quota bytes(std::int64_t{1} << 46, "64 TiB of tensors");
  for (const Leaf& leaf : translation.tree) bytes.add(leaf.tensor ? leaf.tensor.bytes() : 0);
  return is_orbax(translation.to) ? orbax_output(translation, destination, options)
                                  : safetensors_output(translation, destination, is_file, options);
}

std::vector<std::string> loading_arguments(const Translation& translation, const Location& item) {
  if (translation.to != Target::kMaxText) return {};
  const Location full = item.resolved();
  std::vector<std::string> arguments{
      (translation.is_adapter ? "lora.lora_restore_path=" : "load_parameters_path=") + full.path};
  append(arguments, translation.maxtext_args);
  if (translation.is_adapter) return arguments;
  if (translation.files.contains("tokenizer.json") || translation.files.contains("tokenizer_config.json")) {
    append(arguments, {"tokenizer_type=huggingface", "tokenizer_path=" + (full / kCarriedFolder).path});
  }
  return arguments;
}

void carry_files(const Translation& translation, const std::string& prefix, Staging& staging) {
  constexpr std::int64_t kPieceBytes = 8 * kMiB;
  constexpr int kMostAtOnce = 4;
  if (translation.to == Target::kPeft) staging.put(kAdapterConfigFile, translation.adapter_config);
  // Beside an adapter, transformers would take the base's config for that of a whole model.
  const std::string folder = translation.to == Target::kPeft ? std::string(kCarriedFolder) + "/" : prefix;
  if (translation.config) staging.put(folder + kConfigFile, *translation.config);
  const int threads = std::min(requests_in_flight(staging.root()), kMostAtOnce);
  parallel_for(translation.files.size(), threads, [&](std::size_t i) {
    const auto& [name, location] = *std::next(translation.files.begin(), static_cast<std::ptrdiff_t>(i));
    if (name == kConfigFile && translation.config) return;
    const std::unique_ptr<InputFile> from = location.open();
    const std::int64_t size = from->entry().size;
    const std::unique_ptr<OutputFile> to = staging.create(prefix + name, size);
    std::vector<std::byte> piece;
    for (std::int64_t done = 0; done < size; done += kPieceBytes) {
      piece.resize(std::min(kPieceBytes, size - done));
      from->read(done, piece);
      to->write(done, piece);
    }
    to->finish();
  });
}

}  // namespace tensorferry
