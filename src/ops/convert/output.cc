#include "ops/convert/output.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/json.h"
#include "core/parallel.h"
#include "format/limits.h"
#include "format/orbax/writer.h"
#include "format/safetensors/reader.h"
#include "format/safetensors/writer.h"
#include "kernel/checksum.h"
#include "lora/settings.h"
#include "weights/tokenizer_files.h"

namespace tensorferry {
namespace {

Output orbax_output(const Converted& converted, const Location& destination, const OrbaxOptions& options) {
  orbax::Placement placement{
      .item = converted.item, .content = converted.step, .other_trees = converted.other_trees};
  if (converted.to == Target::kMaxText) placement = {"0", "items"};
  if (converted.library != nullptr && !converted.library->item.empty())
    placement = {"0", converted.library->item};
  placement.content.metadata = step_metadata(converted);
  for (const auto& [name, file] : converted.item_files) {
    std::vector<std::string>& items = placement.copied_items;
    if (std::string item = name.substr(0, name.find('/')); items.empty() || items.back() != item)
      items.push_back(std::move(item));
  }
  return {orbax::make_writer(converted.tree, destination.traits(), options, placement),
          placement.item.empty() ? destination : destination / (placement.step_prefix() + placement.item),
          std::string(kCarriedFolder) + "/", placement.item_prefix()};
}

Output safetensors_output(Converted& converted, const Location& destination, bool is_file,
                          const OrbaxOptions& options, std::optional<SchemePlan> scheme) {
  if (orbax::needs_orbax(options))
    throw invalid("--compress, --zarr and --no-ocdbt are for Orbax output, and this is safetensors");
  if (converted.to == Target::kPeft) {
    if (is_file) throw invalid("a PEFT adapter is a folder, since its config lies beside its weights");
    return {safetensors::make_writer(converted.tree, destination.traits(), safetensors::kAdapterFile),
            destination, ""};
  }
  bool is_nested = false;
  for (const Leaf& leaf : converted.tree) {
    is_nested = is_nested || leaf.path.size() > 1;
    if (!leaf.tensor) converted.left_out.push_back({join(leaf.path), "safetensors holds only arrays"});
  }
  std::erase_if(converted.tree, [](const Leaf& leaf) { return !leaf.tensor; });
  if (scheme) {
    if (is_file)
      throw invalid("--scheme writes a folder, since only config.json says how to read the weights");
    auto writer = std::make_unique<safetensors::QuantizingWriter>(converted.tree, std::move(*scheme),
                                                                  destination.traits());
    safetensors::QuantizingWriter* quantizer = writer.get();
    return {std::move(writer), destination, "", "", quantizer};
  }
  Output output{safetensors::make_writer(converted.tree, destination.traits(),
                                         is_file ? destination.resolved().name() : ""),
                destination};
  if (!is_file) {
    output.files_prefix = is_nested ? std::string(kCarriedFolder) + "/" : "";
  } else if (!converted.files.empty()) {
    converted.notes.emplace_back(
        "one file has no place for the config and tokenizer: write a folder to carry them");
  }
  return output;
}

Sidecar::File copy_file(const Location& source, const std::string& name, Staging& staging) {
  constexpr std::int64_t kPieceBytes = 8 * kMiB;
  const std::unique_ptr<InputFile> from = source.open();
  const std::int64_t size = from->entry().size;
  const std::unique_ptr<OutputFile> to = staging.create(name, size);
  std::vector<std::byte> piece;
  std::uint32_t crc = 0;
  for (std::int64_t done = 0; done < size; done += kPieceBytes) {
    piece.resize(std::min(kPieceBytes, size - done));
    from->read(done, piece);
    crc = crc32c(piece, crc);
    to->write(done, piece);
  }
  to->finish();
  return {size, size, crc};
}

}  // namespace

std::string step_metadata(const Converted& converted) {
  nlohmann::json fields = parse_json(converted.step.metadata, "the metadata");
  if (const auto record = converted.provenance.find(lora::kRecord); record != converted.provenance.end())
    fields[lora::kRecord] = parse_json(record->second, "the adapter's settings");
  if (converted.layout) fields.erase("scan_layers");
  return orbax::with_layout(dump_python_json(fields), converted.layout);
}

Output make_output(Converted& converted, const Location& destination, bool is_file,
                   const OrbaxOptions& options, std::optional<SchemePlan> scheme) {
  // A writer lists its units first, and a few bytes of metadata can declare any size.
  Quota bytes(std::int64_t{1} << 46, "64 TiB of tensors");
  const auto count = [&](const Tree& tree) {
    for (const Leaf& leaf : tree) bytes.add(leaf.tensor ? leaf.tensor.bytes() : 0);
  };
  count(converted.tree);
  for (const ItemTree& other : converted.other_trees) count(other.tree);
  return is_orbax(converted.to)
             ? orbax_output(converted, destination, options)
             : safetensors_output(converted, destination, is_file, options, std::move(scheme));
}

std::vector<std::string> loading_arguments(const Converted& converted, const Location& item) {
  if (converted.to != Target::kMaxText) return {};
  const Location full = item.resolved();
  std::vector<std::string> arguments{
      (converted.is_adapter ? "lora.lora_restore_path=" : "load_parameters_path=") + full.path};
  append(arguments, converted.maxtext_args);
  if (converted.is_adapter) return arguments;
  if (converted.files.contains("tokenizer.json") || converted.files.contains("tokenizer_config.json"))
    append(arguments, {"tokenizer_type=huggingface", "tokenizer_path=" + (full / kCarriedFolder).path});
  return arguments;
}

Sidecar carry_files(const Converted& converted, const Output& output, Staging& staging) {
  constexpr int kMostAtOnce = 4;
  Sidecar sidecar{converted.provenance};
  if (!output.files_prefix) return sidecar;
  const std::string& prefix = *output.files_prefix;
  const auto put = [&](const std::string& name, const std::string& content) {
    staging.put(output.tree_prefix + name, content);
    sidecar.record(name, content);
  };
  if (converted.to == Target::kPeft) put(kAdapterConfigFile, converted.adapter_config);
  // Beside an adapter, the base's config would make transformers take the folder for a full model.
  const std::string folder = converted.to == Target::kPeft ? std::string(kCarriedFolder) + "/" : prefix;
  if (converted.config) put(folder + kConfigFile, *converted.config);
  if (converted.generation_config) put(folder + kGenerationConfigFile, *converted.generation_config);

  struct Copy {
    const Location* source;
    std::string name;  // relative to the staging root
    Sidecar::File* record;
  };
  std::vector<Copy> copies;
  for (const auto& [name, file] : converted.files) {
    if (name == kConfigFile && converted.config) continue;
    copies.push_back(
        {&file, fmt::format("{}{}{}", output.tree_prefix, prefix, name), &sidecar.files[prefix + name]});
  }
  for (const auto& [name, file] : converted.item_files)
    copies.push_back({&file, name, &sidecar.files[std::string(kInStep) + name]});
  parallel_for(copies.size(), std::min(requests_in_flight(staging.root()), kMostAtOnce), [&](std::size_t i) {
    *copies[i].record = copy_file(*copies[i].source, copies[i].name, staging);
  });
  return sidecar;
}

}  // namespace tensorferry
