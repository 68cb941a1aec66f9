#include "ops/convert/convert.h"

#include "core/error.h"
#include "core/lists.h"
#include "core/stop.h"
#include "engine/run.h"
#include "ops/convert/attempt.h"
#include "ops/convert/finished.h"
#include "ops/destination.h"
#include "ops/stopwatch.h"
#include "ops/translate/resolve.h"

namespace tensorferry {
namespace {

// What is at the destination may be the work of an attempt that was killed after its commit.
std::optional<Error> refusal_unless_finished(const Location& destination, bool is_file,
                                             const Checkpoint& source, const ConvertOptions& options) try {
  require_destination(destination, is_file, &source, options.overwrite);
  return std::nullopt;
} catch (const Error& error) {
  if (!options.resume || options.dry_run || error.kind() != Error::Kind::kInvalid) throw;
  return error;
}

void require_room(const Conversion& conversion, bool is_spread, ConvertReport& report) {
  const ConvertOptions& options = conversion.options;
  // How much compression saves is not known beforehand, and an earlier attempt holds room that this one gets.
  const bool is_known = options.orbax.compression == Compression::kNone &&
                        !Staging::journal_folder(conversion.destination, conversion.kind).stat();
  for (const std::string& lack :
       {lack_of_room(conversion.destination, is_known ? report.bytes : 0, "the output"),
        lack_of_room(locate(options.resources.scratch), is_spread ? 0 : report.scratch_bytes, "--scratch")}) {
    if (lack.empty()) continue;
    if (!options.dry_run) throw Error(Error::Kind::kIo, lack);
    report.warnings.push_back(lack);
  }
}

void describe(const Conversion& conversion, const Plan& plan, ConvertReport& report) {
  const Translation& translation = conversion.translation;
  report.destination = conversion.output.tree.path;
  report.to = translation.to;
  report.layout = translation.layout;
  report.family = translation.family;
  report.tensors = std::ssize(conversion.writer().tensors());
  report.bytes = plan.bytes;
  report.memory_bytes = plan.memory_bytes();
  report.scratch_bytes = plan.scratch_bytes;
  report.detours = plan.detours;
  report.left_out = translation.left_out;
  report.warnings = translation.warnings;
  if (conversion.output.files_prefix) append(report.warnings, flaws_of(translation.files));
  report.maxtext_args = loading_arguments(translation, conversion.output.tree);
}

}  // namespace

ConvertReport convert(const Location& source, const Location& destination, const ConvertOptions& options,
                      Cluster* cluster, const Journal::Pace& pace) {
  const StopScope stop(options.resources.cancel);
  const Stopwatch watch;
  Checkpoint checkpoint = open_checkpoint(source, options.selection);
  const bool is_file = Conversion::kind_for(destination, options) == Staging::Kind::kFile;
  const std::optional<Error> refusal = refusal_unless_finished(destination, is_file, checkpoint, options);
  if (options.overwrite && !options.adapter.path.empty())
    require_spared(destination, open_checkpoint(options.adapter.path), "adapter");
  ConvertReport report{.source = checkpoint.location.path,
                       .dry_run = options.dry_run,
                       .notes = std::exchange(checkpoint.notes, {})};
  const Conversion conversion(std::move(checkpoint), destination, options);
  append(report.notes, conversion.translation.notes);
  append(report.notes, survey(conversion.writer().tensors()));
  Plan plan = make_plan(conversion.writer(), conversion.options.resources);
  describe(conversion, plan, report);
  if (refusal) {
    if (!is_finished(conversion)) throw Error(*refusal);
    report.notes.push_back(
        fmt::format("{} already holds these tensors, and is left as it is", destination.shown()));
  } else {
    require_room(conversion, cluster != nullptr, report);
    if (!options.dry_run) attempt(conversion, std::move(plan), cluster, pace, report);
  }
  report.seconds = watch.seconds();
  return report;
}

ConvertReport convert(const std::string& source, const std::string& destination,
                      const ConvertOptions& options) {
  return convert(locate(source), locate(destination), options);
}

}  // namespace tensorferry
