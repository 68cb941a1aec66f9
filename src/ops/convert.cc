#include "ops/convert.h"

#include <algorithm>
#include <chrono>

#include "core/error.h"
#include "core/lists.h"
#include "core/text.h"
#include "engine/run.h"
#include "format/safetensors/reader.h"
#include "ops/destination.h"
#include "ops/output.h"
#include "store/local_store.h"
#include "store/scratch.h"

namespace tensorferry {
namespace {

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
  const Output output = make_output(translation, destination, is_file, wanted.orbax);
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
