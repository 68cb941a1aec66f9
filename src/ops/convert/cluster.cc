#include "ops/convert/cluster.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/json.h"
#include "engine/run.h"
#include "format/any/open.h"
#include "lora/adapter.h"
#include "ops/convert/checked_units.h"
#include "ops/convert/quantizing.h"

namespace tensorferry {
namespace {

// Starting and draining a task takes a few requests' time, and a lost worker loses one task.
constexpr std::int64_t kLeastTaskBytes = 16 * kMiB;
constexpr std::int64_t kMostTaskBytes = 2 * kGiB;
constexpr std::int64_t kLeastRounds = 4;

// Tasks consist of whole batches, so that a chunk which several units need is still read once.
std::vector<Task> partition(const Task& units, const Plan& plan, std::int64_t workers) {
  std::int64_t total = 0;
  std::size_t spilling = 0;  // the batches that go through the scratch folder come first
  for (std::size_t i = 0; i < plan.batches.size(); ++i) {
    total += plan.batches[i].bytes;
    if (!plan.batches[i].last_uses.empty()) spilling = i + 1;
  }
  const std::int64_t count = workers * std::max(kLeastRounds, ceil_div(total, workers * kMostTaskBytes));
  const std::int64_t share = std::max(ceil_div(total, count), kLeastTaskBytes);
  std::vector<Task> tasks;
  std::int64_t assigned = 0;
  std::int64_t end = 0;
  for (std::size_t i = 0; i < plan.batches.size(); ++i) {
    const Batch& batch = plan.batches[i];
    if (assigned >= end && (i == 0 || i >= spilling || !plan.batches[i - 1].last_uses.empty())) {
      tasks.emplace_back();
      end = round_up(assigned + 1, share);
    }
    for (const std::uint32_t place : std::span(plan.order).subspan(batch.first, batch.count))
      tasks.back().push_back(units[place]);
    assigned += batch.bytes;
  }
  return tasks;
}

}  // namespace

void dispatch(const Conversion& conversion, const Fingerprint& fingerprint, const std::string& attempt_name,
              const Task& units, const Plan& plan, Cluster& cluster,
              const std::function<void(std::vector<UnitResult>)>& on_written) {
  if (units.empty()) return;
  conversion.writer().open_to_guests();
  nlohmann::json job_spec{{"fingerprint", fingerprint}, {"staging", attempt_name}};
  // A run may have a newer step by the time that a worker looks.
  if (const auto step = conversion.options.selection.step) job_spec["step"] = *step;
  if (const auto& adapter = conversion.converted.adapter; adapter && adapter->step)
    job_spec["adapter"] = adapter->location.resolved().path;
  const std::unique_ptr<Cluster, decltype([](Cluster* running) { running->stop(); })> stopper(&cluster);
  const std::vector<Task> tasks = partition(units, plan, std::max(cluster.connect(), 1));
  cluster.start(dump_json(job_spec), tasks);
  for (std::size_t left = tasks.size(); left > 0;) {
    throw_if_cancelled(conversion.options.resources.cancel);
    const std::string results = cluster.collect();
    on_written(results.empty() ? std::vector<UnitResult>() : decode_results(results));
    if (!results.empty()) --left;
  }
}

Worker::Worker(const Location& source, const Location& destination, ConvertOptions options,
               const std::string& job_spec) {
  const nlohmann::json driver = parse_json(job_spec, "the driver's ticket");
  if (driver.contains("step")) options.selection.step = driver["step"];
  settle_scheme(options);
  OpenedSource opened = open_source(source, options);
  std::optional<Checkpoint> adapter;
  if (driver.contains("adapter")) adapter = lora::open_adapter(driver["adapter"]);
  conversion_.emplace(std::move(opened), destination, options, adapter ? &*adapter : nullptr);
  if (const std::string change = difference(driver.at("fingerprint"), conversion_->fingerprint());
      !change.empty()) {
    throw advise(invalid("this worker would not write what the driver has planned: {}", change),
                 "the machines have different files or releases, or the source has changed.");
  }
  staging_.emplace(conversion_->destination, Staging::Role::kGuest, driver.at("staging"));
  conversion_->writer().begin_as_guest(*staging_);
}

std::string Worker::write(const Task& task) {
  Writer& writer = conversion_->writer();
  const Resources& resources = conversion_->options.resources;
  if (conversion_->output.quantizer != nullptr)
    measure_for_units(*conversion_->output.quantizer, task, resources);
  CheckedUnits units(*conversion_, task);
  std::vector<UnitResult> results(task.size());
  run(units, make_plan(units, resources), resources, {}, [&](std::int64_t place, const Losses& losses) {
    results[place] = {writer.record(task[place]), losses};
  });
  writer.flush();
  writer.close();
  return encode_results(results);
}

}  // namespace tensorferry
