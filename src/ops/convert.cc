#include "ops/convert.h"

#include <algorithm>
#include <chrono>

#include "core/error.h"
#include "core/lists.h"
#include "core/text.h"
#include "engine/run.h"
#include "format/model_files.h"
#include "format/orbax/writer.h"
#include "format/safetensors/reader.h"
#include "format/safetensors/writer.h"
#include "ops/destination.h"
#include "ops/translate.h"
#include "store/local_store.h"
#include "store/scratch.h"

namespace tensorferry {
namespace {

// A format's writer, and where the things around its tensors go.
struct Output {
  std::unique_ptr<Writer> writer;
  Location tree;                            // the item, model folder or file
  std::optional<std::string> files_prefix;  // of the model files; nothing if there is no place for them
};

Output orbax_output(const Translation& translation, const Location& destination,
                    const OrbaxOptions& options) {
  orbax::Placement placement;
  if (translation.to == Target::kMaxText) placement = {"0", "items"};
  placement.content = {orbax::with_layout("{}", translation.layout)};
  return {orbax::make_writer(translation.tree, destination.traits(), options, placement),
          placement.item.empty() ? destination : destination / placement.step / placement.item,
          placement.item_prefix() + kCarriedFolder + "/"};
}

Output safetensors_output(Translation& translation, const Location& destination, bool is_file,
                          const OrbaxOptions& options) {
  if (options != OrbaxOptions())
    throw invalid("--compress, --zarr and --no-ocdbt are for Orbax output, and this is safetensors");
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

std::vector<std::string> loading_arguments(const Translation& translation, const Location& item) {
  if (translation.to != Target::kMaxText) return {};
  const Location full = item.resolved();
  std::vector<std::string> arguments{"load_parameters_path=" + full.path};
  append(arguments, translation.maxtext_args);
  if (translation.files.contains("tokenizer.json") || translation.files.contains("tokenizer_config.json")) {
    append(arguments, {"tokenizer_type=huggingface", "tokenizer_path=" + (full / kCarriedFolder).path});
  }
  return arguments;
}

void carry_files(const Translation& translation, const std::string& prefix, Staging& staging) {
  constexpr std::int64_t kPieceBytes = 8 * kMiB;
  if (translation.config) staging.put(prefix + kConfigFile, *translation.config);
  for (const auto& [name, location] : translation.files) {
    if (name == kConfigFile && translation.config) continue;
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
  }
}

// The system's temporary folder is often small, or memory, so scratch files go beside the output.
std::string scratch_for(const Location& destination, const std::string& given) {
  if (!given.empty() && !locate(given).is_folder())
    throw invalid("the scratch folder {} does not exist", printable(given));
  if (!given.empty() || destination.store != local_store()) return scratch_folder(given);
  const Location folder = destination.nearest_existing();
  return folder.is_folder() ? folder.path : folder.parent().path;
}

void require_room(const Location& destination, const std::string& scratch, const ConvertOptions& options,
                  ConvertReport& report) {
  // How much compression saves is not known beforehand.
  const std::int64_t least = options.orbax.compression == Compression::kNone ? report.bytes : 0;
  for (const std::string& lack : {lack_of_room(destination, least, "the output"),
                                  lack_of_room(locate(scratch), report.scratch_bytes, "--scratch")}) {
    if (lack.empty()) continue;
    if (!options.dry_run) throw Error(Error::Kind::kIo, lack);
    report.warnings.push_back(lack);
  }
}

void write_output(const Translation& translation, const Output& output, const Plan& plan,
                  const Resources& resources, Staging& staging, ConvertReport& report) {
  Writer& writer = *output.writer;
  if (output.files_prefix) carry_files(translation, *output.files_prefix, staging);
  writer.begin(staging);
  const std::vector<Loss> losses = run(writer, plan, resources);
  writer.finish({translation.provenance});
  throw_if_cancelled(resources.cancel);
  staging.commit();
  for (std::size_t i = 0; i < losses.size(); ++i) {
    if (losses[i].values == 0) continue;
    report.rounded.push_back(
        {writer.names()[i], losses[i].values, losses[i].overflowed, volume(writer.tensors()[i].shape())});
  }
}

}  // namespace

ConvertReport convert(const Location& source, const Location& destination, const ConvertOptions& options) {
  const auto start = std::chrono::steady_clock::now();
  ConvertOptions wanted = options;
  const bool is_file = destination.path.ends_with(safetensors::kSuffix) && wanted.to != Target::kOrbax &&
                       wanted.to != Target::kMaxText;
  if (is_file && !wanted.to) wanted.to = Target::kSafetensors;

  Checkpoint checkpoint = open_checkpoint(source, wanted.selection);
  require_destination(destination, is_file, &checkpoint, wanted.overwrite);
  ConvertReport report{.source = checkpoint.location.path,
                       .dry_run = wanted.dry_run,
                       .notes = std::exchange(checkpoint.notes, {})};
  Translation translation = translate(std::move(checkpoint), wanted);
  const bool is_orbax = translation.to == Target::kMaxText || translation.to == Target::kOrbax;
  const Output output = is_orbax ? orbax_output(translation, destination, wanted.orbax)
                                 : safetensors_output(translation, destination, is_file, wanted.orbax);
  if (translation.tree.empty()) throw invalid("{} holds nothing to convert", printable(report.source));
  append(report.notes, translation.notes);
  append(report.notes, survey(output.writer->tensors()));
  wanted.resources.scratch = scratch_for(destination, wanted.resources.scratch);
  const Plan plan = make_plan(*output.writer, wanted.resources);

  report.destination = output.tree.path;
  report.to = translation.to;
  report.layout = translation.layout;
  report.family = translation.family;
  report.tensors = std::ssize(output.writer->tensors());
  report.bytes = plan.bytes;
  report.memory_bytes = plan.memory_bytes();
  report.scratch_bytes = plan.scratch_bytes;
  report.detours = plan.detours;
  report.left_out = std::move(translation.left_out);
  report.warnings = translation.warnings;
  report.maxtext_args = loading_arguments(translation, output.tree);
  require_room(destination, wanted.resources.scratch, wanted, report);
  if (!wanted.dry_run) {
    Staging staging(destination, is_file ? Staging::Kind::kFile : Staging::Kind::kFolder);
    write_output(translation, output, plan, wanted.resources, staging, report);
  }
  report.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return report;
}

ConvertReport convert(const std::string& source, const std::string& destination,
                      const ConvertOptions& options) {
  return convert(locate(source), locate(destination), options);
}

}  // namespace tensorferry
