#include "tensorferry/check.h"

#include <map>
#include <mutex>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "core/stop.h"
#include "core/text.h"
#include "engine/run.h"
#include "engine/slab_sink.h"
#include "format/any/open.h"
#include "format/orbax/reader.h"
#include "format/orbax/step.h"
#include "format/sidecar.h"
#include "kernel/values.h"
#include "lora/adapter.h"
#include "ops/check/against.h"
#include "weights/resolve.h"

namespace tensorferry {
namespace {

class SpecialsSink final : public SlabSink {
 public:
  explicit SpecialsSink(std::vector<Tensor> tensors) : SlabSink(std::move(tensors), 1) {}

  [[nodiscard]] const std::map<std::size_t, Specials>& found() const { return found_; }

  Bytes encode(std::int64_t number, MutableBytes buffer) override {
    const std::size_t tensor = unit(number).segments.front().tensor;
    const Specials specials = count_specials(buffer, tensors()[tensor].dtype());
    if (specials.nan + specials.inf == 0) return {};
    const std::scoped_lock lock(mutex_);
    found_[tensor].nan += specials.nan;
    found_[tensor].inf += specials.inf;
    return {};
  }

 private:
  std::mutex mutex_;
  std::map<std::size_t, Specials> found_;
};

// Returns the leaves whose files are all present, and reports the others.
Tree intact_leaves(Tree leaves, CheckReport& report) try {
  std::erase_if(leaves, [](const Leaf& leaf) { return !leaf.tensor; });
  report.tensors += std::ssize(leaves);
  append(report.notes, survey(tensors_of(leaves)));
  return leaves;
} catch (const Error& first) {
  if (first.kind() != Error::Kind::kDamaged) throw;
  std::erase_if(leaves, [&](const Leaf& leaf) {
    try {
      for (const Source* source : sources_of(leaf.tensor)) std::ignore = source->survey();
      return false;
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::kDamaged) throw about(printable(leaf.path), error);
      report.damaged.push_back({join(leaf.path), error.what()});
      return true;
    }
  });
  return leaves;
}

void read_everything(const Tree& leaves, const Resources& resources, CheckReport& report) {
  SpecialsSink sink(tensors_of(leaves));
  const Plan plan = make_plan(sink, resources);
  std::map<std::size_t, std::string> problems;
  run(sink, plan, resources,
      [&](std::size_t tensor, const Error& error) { problems.try_emplace(tensor, error.what()); });
  report.bytes += plan.bytes;
  for (const auto& [tensor, problem] : problems)
    report.damaged.push_back({join(leaves[tensor].path), problem});
  for (const auto& [tensor, specials] : sink.found())
    report.non_finite.push_back({join(leaves[tensor].path), specials.nan, specials.inf});
}

// Returns the damage in a file that opening verifies.
std::optional<Error> damage_in(const Location& file) {
  return refusal_of([&] { std::ignore = file.open(); });
}

void check_files(const Checkpoint& checkpoint, CheckReport& report) {
  ModelFiles intact;
  intact.rejected = checkpoint.files.rejected;
  for (const auto& [name, file] : checkpoint.files) {
    const std::optional<Error> damage = damage_in(file);
    damage ? report.damaged.push_back({"", damage->what()}) : void(intact.emplace(name, file));
  }
  for (const std::string& flaw : flaws_of(intact)) report.damaged.push_back({"", flaw});
  for (const auto& [name, file] : checkpoint.step_files) {
    if (const std::optional<Error> damage = damage_in(file)) report.damaged.push_back({"", damage->what()});
  }
  // Another tool's iterator files have no checksums, but they must be there, and be JSON.
  const auto read_iterators = [&] { std::ignore = orbax::read_iterators(checkpoint); };
  if (const std::optional<Error> damage =
          checkpoint.step_files.empty() ? refusal_of(read_iterators) : std::nullopt)
    report.damaged.push_back({"", damage->what()});
  std::map<std::string, std::vector<std::string>> changes;
  for (const auto& [name, file] : checkpoint.editable_files) {
    if (damage_in(file)) changes[file.is_file() ? "edited" : "removed"].push_back(name);
  }
  for (const auto& [change, names] : changes)
    report.notes.push_back(
        fmt::format("{} since tensorferry wrote the model: {}", change, listed(names, names.size())));
}

// Of an item that is no tree, only the JSON of Orbax's own handlers can be told from damage.
void check_json_item(const Location& folder) {
  std::vector<Entry> files = folder.list_files();
  std::erase_if(files, [](const Entry& file) { return file.name == kCommitMarker; });
  if (files.empty()) throw damaged("{} has lost its file", folder.shown());
  for (const Entry& file : files) {
    if (orbax::is_handler_file(file.name))
      std::ignore = parse_json((folder / file.name).read(kGiB), (folder / file.name).shown());
  }
}

void check_other_item(const Checkpoint& checkpoint, const std::string& item, const Resources& resources,
                      CheckReport& report) try {
  const Location folder = checkpoint.step_folder / item;
  const auto& handlers = checkpoint.step_content.handlers;
  const std::string handler = handlers.contains(item) ? handlers.at(item) : "";
  const bool is_tree = orbax::is_item(folder) || checkpoint.step_files.contains(item + "/" + kSidecarFile) ||
                       handler.ends_with("StandardCheckpointHandler") ||
                       handler.ends_with("PyTreeCheckpointHandler");
  if (!is_tree && handler.find("Json") != std::string::npos) check_json_item(folder);
  if (is_tree)
    read_everything(intact_leaves(orbax::tree_under_name(checkpoint, item), report), resources, report);
} catch (const Error& error) {
  if (error.kind() == Error::Kind::kDamaged) return report.damaged.push_back({"", error.what()});
  if (error.kind() != Error::Kind::kInvalid) throw;
  report.notes.push_back(fmt::format("the item {} was not checked: {}", printable(item), first_line(error)));
}

// Returns why intact files hold nothing that could be loaded, or an empty string.
std::string uselessness_of(const Checkpoint& checkpoint) {
  if (checkpoint.format == Checkpoint::Format::kOrbax) return "";
  if (checkpoint.tree.empty()) return "it holds no tensors";
  const std::optional<KnownCause> known = known_cause(evidence_of(checkpoint));
  const auto is_matrix = [](const Leaf& leaf) {
    return leaf.tensor && leaf.tensor.rank() > 1 && !is_known("task_heads", join(leaf.path)) &&
           !is_known("value_heads", join(leaf.path));
  };
  if (!known && checkpoint.format == Checkpoint::Format::kHuggingFace &&
      std::ranges::none_of(checkpoint.tree, is_matrix) && model_if_known(checkpoint, {}))
    return "it holds none of its model's matrices";
  const bool claims_model =
      checkpoint.files.contains(kConfigFile) || checkpoint.files.contains(kAdapterConfigFile);
  return known && known->is_unusable && claims_model
             ? advise(mismatch("it holds no usable weights"), known->cause, known->fix).what()
             : "";
}

}  // namespace

CheckReport check(const std::string& checkpoint, const CheckOptions& options) {
  const StopScope stop(options.resources.cancel);
  // Naming a model or a layout requests a comparison, just as `against` does.
  std::string against = options.against;
  if (against.empty()) against = options.model.config.empty() ? options.model.model : options.model.config;
  if (against.empty() && options.layout)
    throw invalid("a layout is checked only against a model: add --against MODEL");

  CheckReport report{.path = checkpoint};
  Checkpoint opened;
  const Selection selection{options.selection.step, options.selection.item, against.empty()};
  try {
    opened = options.against.empty() ? open_to_check(locate(checkpoint), selection)
                                     : open_checkpoint(checkpoint, selection);
    require_indexed(opened);
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::kDamaged) throw;
    return {.path = checkpoint, .damaged = {{"", error.what()}}};
  }
  report.diagnosis = uselessness_of(opened);
  if (report.diagnosis.empty()) report.diagnosis = lora::flaw_of(opened);
  if (report.diagnosis.empty() && !against.empty())
    report = check_against(opened, checkpoint, against, options.layout, options.model);
  report.path = opened.location.path;
  report.notes.insert(report.notes.begin(), opened.notes.begin(), opened.notes.end());
  const Tree intact = intact_leaves(opened.tree, report);
  if (options.against.empty()) {
    read_everything(intact, options.resources, report);
    check_files(opened, report);
    if (opened.is_whole_step) {
      for (const std::string& item : opened.other_items)
        check_other_item(opened, item, options.resources, report);
      for (const std::string& item : opened.lost_items)
        report.damaged.push_back({"", fmt::format("{} is missing", (opened.step_folder / item).shown())});
    }
    if (!opened.has_checksums) {
      report.notes.emplace_back(
          "tensorferry did not write these files, and other tools store no checksums of the data: a flipped "
          "bit may go unseen");
    }
  }
  report.ok = report.diagnosis.empty() && report.damaged.empty() && report.non_finite.empty();
  return report;
}

}  // namespace tensorferry
