#include "tensorferry/steps.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "core/parallel.h"
#include "core/stop.h"
#include "core/text.h"
#include "format/any/open.h"
#include "format/file_names.h"
#include "format/orbax/folders.h"
#include "store/staging.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kMaxStepJsonBytes = 64 * kMiB;

// Returns an empty object if the file is absent, and adds a note if it is damaged.
nlohmann::json object_in(const Location& file, std::vector<std::string>& notes) {
  nlohmann::json fields;
  const std::optional<Error> damage = refusal_of([&] {
    if (file.is_file()) fields = parse_json(file.read(kMaxStepJsonBytes), file.shown());
  });
  if (damage) notes.push_back(first_line(*damage));
  return fields.is_object() ? fields : nlohmann::json::object();
}

void describe_step(const Location& listed, StepInfo& step, std::vector<std::string>& notes) {
  const Location folder = listed.snapshot(true);
  for (const Entry& file : folder.list_files()) step.bytes += file.is_folder ? 0 : file.size;
  for (const orbax::Item& item : orbax::list_items(folder)) step.items.push_back(item.name);
  nlohmann::json fields = object_in(folder / orbax::kStepFile, notes);
  if (const nlohmann::json& time = fields["commit_timestamp_nsecs"]; time.is_number())
    step.time = time.get<double>() / 1e9;
  if (fields["custom_metadata"].is_object()) step.metadata = dump_json(fields["custom_metadata"]);
  // Older releases of Orbax keep the metrics only in an item.
  const nlohmann::json& metrics = fields["metrics"];
  step.metrics = dump_json(
      metrics.is_object() && !metrics.empty() ? metrics : object_in(folder / "metrics/metrics", notes));
}

void require_run_folder(const Location& folder, const orbax::Steps& found) {
  if (!folder.stat()) throw invalid("{} does not exist", folder.shown());
  if (!found.finished.empty() || !found.unfinished.empty()) return;
  if (!holds_safetensors(folder) && orbax::state_of(folder) == orbax::StepState::kNoStep) return;
  throw advise(invalid("{} is one checkpoint, and has no steps", folder.shown()), {},
               "give the folder that holds a run's steps, or list its tensors with `tensorferry inspect`");
}

}  // namespace

StepsReport steps(const std::string& run, const Resources& resources) {
  const StopScope stop(resources.cancel);
  const Location given = locate(run);
  const bool is_folder = given.is_folder();
  const Location folder = is_folder ? orbax::run_in(given) : given;
  const orbax::Steps found = is_folder ? orbax::list_steps(folder) : orbax::Steps();
  require_run_folder(folder, found);

  StepsReport report{folder.path};
  for (const auto& [number, place] : found.finished) report.steps.push_back({number, place.path, true});
  for (const std::string& name : found.unfinished) {
    const std::optional<std::int64_t> number =
        orbax::step_number(name.substr(0, name.find(kUnfinishedSuffix)));
    report.steps.push_back({number.value_or(0), (folder / name).path});
  }
  std::ranges::stable_sort(report.steps, {}, &StepInfo::step);

  std::vector<std::vector<std::string>> notes(report.steps.size());
  parallel_for(report.steps.size(), requests_in_flight(folder), [&](std::size_t i) {
    StepInfo& step = report.steps[i];
    const Location place{folder.store, step.path};
    try {
      describe_step(place, step, notes[i]);
    } catch (const Error& error) {
      // A running job may commit or remove a step at any moment.
      if (error.kind() != Error::Kind::kIo ||
          (step.finished && orbax::state_of(place) == orbax::StepState::kFinished))
        throw;
      step.finished = false;
      notes[i].push_back(first_line(error));
    }
  });
  for (std::vector<std::string>& more : notes) append(report.notes, std::move(more));
  std::vector<std::string> others = found.rivals;
  append(others, found.others);
  if (!others.empty()) report.notes.push_back("other checkpoints in this folder: " + listed(others));
  return report;
}

std::string to_json(const StepsReport& report) {
  nlohmann::json steps = nlohmann::json::array();
  for (const StepInfo& step : report.steps) {
    steps.push_back({{"step", step.step},
                     {"path", step.path},
                     {"finished", step.finished},
                     {"items", step.items},
                     {"bytes", step.bytes},
                     {"time", step.time ? nlohmann::json(*step.time) : nullptr},
                     {"metrics", parse_json(step.metrics, "the metrics")},
                     {"metadata", parse_json(step.metadata, "the metadata")}});
  }
  return dump_json({{"path", report.path}, {"steps", steps}, {"notes", report.notes}});
}

}  // namespace tensorferry
