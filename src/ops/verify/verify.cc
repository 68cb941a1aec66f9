#include "tensorferry/verify.h"

#include <algorithm>

#include "core/error.h"
#include "core/stop.h"
#include "core/stopwatch.h"
#include "core/text.h"
#include "destination/destination.h"
#include "engine/budget.h"
#include "engine/compare.h"
#include "format/any/open.h"
#include "format/model_files.h"
#include "forward/agreement.h"
#include "ops/verify/comparison.h"
#include "ops/verify/plot.h"
#include "store/staging.h"

namespace tensorferry {
namespace {

// This allows two roundings to bfloat16, one in each direction of a conversion.
constexpr double kRoundingShare = 0x1p-7;

void validate(const VerifyOptions& options) {
  if (options.logits.empty() == options.against.empty())
    throw invalid("verify needs one reference: --logits FILE or --against CKPT");
  if (!options.logits.empty() && !options.ids.empty())
    throw invalid("--ids is for --against: a file of logits has its own");
  if (!(options.atol.value_or(0) >= 0 && options.max_kl.value_or(0) >= 0))
    throw invalid("a limit is a number, and not negative");
  if (options.plot.empty()) return;
  const Location plot = locate(options.plot);
  if (!plot.path.ends_with(".svg") || plot.is_folder() || plot.parent().nearest_existing().is_file())
    throw invalid("--plot names an .svg file, and {} cannot be one", plot.shown());
}

// A MaxText checkpoint that another program wrote has no config.json, so it borrows the other side's.
void share_config(Checkpoint& a, Checkpoint& b) {
  if (!a.files.contains(kConfigFile)) a.files = b.files;
  if (!b.files.contains(kConfigFile)) b.files = a.files;
}

std::vector<Difference> differing(const std::vector<std::string>& names, const Network& ours,
                                  const Network& theirs, const Resources& resources) {
  std::vector<Tensor> pairs;
  std::vector<Difference> results;
  for (const std::string& name : names) {
    const Tensor& tensor = ours.tensors().at(name);
    const auto other = theirs.tensors().find(name);
    if (other == theirs.tensors().end() || other->second.shape() != tensor.shape()) continue;
    append(pairs, {tensor, other->second});
    results.push_back({name, "values", 0, volume(tensor.shape())});
  }
  compare_values(std::move(pairs), {.rtol = kRoundingShare, .resources = resources}, results);
  std::erase_if(results, [](const Difference& result) { return result.values == 0; });
  std::ranges::stable_sort(results, std::greater<>(), &Difference::max_abs);
  return results;
}

void note_blind_spots(const Network& network, const Reference& reference, VerifyReport& report) {
  if (reference.vocabulary != network.vocabulary()) {
    report.notes.push_back(
        fmt::format("the vocabularies have {} and {} tokens, and the logits that both have are compared",
                    network.vocabulary(), reference.vocabulary));
  }
  if (reference.precision != DType::kFloat32) {
    report.notes.push_back(
        fmt::format("the reference was computed in {}, and small faults can hide in its rounding: one in "
                    "float32 proves more",
                    report.precision));
  }
  const std::int64_t longest = std::ranges::max(reference.positions) + 1;
  if (const auto window = network.windows().lower_bound(longest); window != network.windows().end())
    report.notes.push_back(
        fmt::format("{} do not test the attention window of {}", counted(longest, "token"), *window));
}

}  // namespace

VerifyReport verify(const std::string& checkpoint, const VerifyOptions& options) {
  const StopScope stop(options.resources.cancel);
  const Stopwatch watch;
  validate(options);
  Resources resources = options.resources;
  resources.progress = {};
  ThreadPool pool(budget_of(resources).threads, resources.cancel);
  std::int64_t memory = network_memory(resources) - kAgreementBytes;

  Checkpoint opened = open_checkpoint(checkpoint, options.selection);
  std::optional<LoadedNetwork> other;
  std::optional<Checkpoint> second;
  if (!options.against.empty()) {
    share_config(opened, second.emplace(open_checkpoint(options.against)));
    memory /= 2;
    other = load_network(*second, options.model, {}, resources, memory, &opened);
  }
  const LoadedNetwork loaded = load_network(std::move(opened), options.model, options.adapter, resources,
                                            memory, second ? &*second : nullptr);
  second.reset();
  Network& network = *loaded.network;
  std::unique_ptr<Reference> reference;
  if (other) {
    reference = running_reference(*other->network, network, options.ids, pool);
    other->network->require_ids(reference->ids);
    other->network->prepare({std::ssize(reference->ids)}, memory, resources);
  } else {
    Recording recording = open_recording(locate(options.logits), memory / 2);
    memory -= recording.held_bytes;
    reference = recorded_reference(std::move(recording), network, resources);
  }
  network.require_ids(reference->ids);
  network.prepare({std::ssize(reference->ids)}, memory, resources);

  VerifyReport report{.path = loaded.path,
                      .reference = other ? other->path : options.logits,
                      .family = loaded.family,
                      .tokens = std::ssize(reference->ids),
                      .precision = std::string(name_of(reference->precision)),
                      .notes = loaded.notes};
  if (other) append(report.notes, other->notes);
  note_blind_spots(network, *reference, report);
  if (other && other->network->windows() != network.windows())
    report.notes.emplace_back("the two configs have different attention windows");
  // This detects an unwritable path before the work is done.
  std::optional<Staging> plot;
  Destination chart;
  if (!options.plot.empty()) {
    chart = resolve_destination(locate(options.plot), Destination::Kind::kFile);
    settle(chart);
    chart.replaced = occupants(chart);
    plot.emplace(chart);
  }
  const std::vector<std::string> suspects =
      compare_with_reference({loaded, other ? &*other : nullptr, *reference, pool}, options, report);
  if (other && !suspects.empty()) {
    report.differing = differing(suspects, network, *other->network, resources);
    if (report.differing.empty())
      report.notes.emplace_back(
          "that block's tensors agree within rounding, so look at the configs and the rotary ordering");
  }
  report.seconds = watch.seconds();
  if (plot) {
    plot->put(chart.place.name(), plot_errors(report));
    plot->commit();
  }
  return report;
}

}  // namespace tensorferry
