#include "format/orbax/steps.h"

#include <algorithm>
#include <array>
#include <boost/algorithm/string/case_conv.hpp>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "core/parallel.h"
#include "core/text.h"
#include "format/ocdbt/database.h"
#include "format/sidecar.h"
#include "store/staging.h"

namespace tensorferry::orbax {
namespace {

template <std::size_t kCount>
using Words = std::array<std::string_view, kCount>;

constexpr Words<7> kMainItems{"items", "default", "params", "model_params", "state", "model", "pytree"};
constexpr Words<6> kSideItems{"optimizer_state", "opt_state", "optimizer", "config", "metrics", "iter"};

constexpr Words<8> kUsualPrefixes{"",       "step_",        "checkpoint_",      "ckpt_",
                                  "chkpt_", "global_step_", "checkpoint_step_", "iter_"};

// Trainers keep further copies under names with such a word, in a folder that may have no step of the run
// yet.
constexpr auto kCopyWords =
    std::to_array<std::string_view>({"avg", "average", "averaged", "backup", "best", "copy", "ema", "eval",
                                     "export", "merged", "pretrained"});
// These name a copy if one folder has them, and a run if several do.
constexpr auto kLoneCopyWords = std::to_array<std::string_view>(
    {"base", "final", "init", "initial", "old", "ref", "reference", "teacher"});

constexpr std::int64_t kMaxStepFileBytes = 64 * kMiB;

std::string_view prefix_of(std::string_view name) { return name.substr(0, name.rfind('_') + 1); }

bool is_temporary(std::string_view name) { return name.find(kUnfinishedSuffix) != std::string_view::npos; }

bool has_word(std::string_view prefix, std::span<const std::string_view> words) {
  return std::ranges::any_of(split(boost::to_lower_copy(std::string(prefix)), '_'),
                             [&](const std::string& word) { return std::ranges::count(words, word) > 0; });
}

// Returns null if the file is absent or cannot be parsed. Its damage is reported by whoever opens the step.
nlohmann::json step_fields(const Location& step) {
  const Location file = step / kStepFile;
  return unless_damaged([&] {
    return file.is_file() ? parse_json(file.read(kMaxStepFileBytes), file.shown()) : nlohmann::json();
  });
}

// Orbax writes the step's metadata when it begins, and adds this time when it has finished.
bool lacks_commit_time(const Location& step) {
  const nlohmann::json fields = step_fields(step);
  return fields.is_object() && fields.value("init_timestamp_nsecs", nlohmann::json()).is_number() &&
         fields.value("commit_timestamp_nsecs", nlohmann::json()).is_null();
}

bool has_files_of_a_handler(const Location& folder) {
  return std::ranges::any_of(
      folder.list(), [](const Entry& entry) { return !entry.is_folder && is_handler_file(entry.name); });
}

// A numbered tree in a folder makes that folder a run, and not a step.
bool has_tree_items(const Location& folder) {
  return std::ranges::any_of(list_items(folder),
                             [](const Item& item) { return item.is_tree && !step_number(item.name); });
}

bool has_trace_of_a_step(const Location& folder) {
  return (folder / kStepFile).is_file() || is_item(folder) || (folder.is_folder() && has_tree_items(folder));
}

struct Candidate {
  std::string name;  // its name in the listing
  std::string final_name;
  std::int64_t number;
  StepState state = StepState::kInterrupted;
  bool may_be_a_step = true;
  bool needs_company = false;  // it is a step only beside another with its prefix
};

void examine(const Location& run, Candidate& candidate) {
  const std::string_view prefix = prefix_of(candidate.final_name);
  const bool is_usual = is_usual_prefix(prefix);
  candidate.may_be_a_step = is_usual || !has_word(prefix, kCopyWords);
  if (is_temporary(candidate.name)) return;
  const Location step = run / candidate.name;
  candidate.state = state_of(step);
  if (is_usual || !candidate.may_be_a_step || candidate.state < StepState::kUnmarked) return;
  const StepOrigin origin = origin_of(step);
  candidate.may_be_a_step = origin != StepOrigin::kNoManager;
  candidate.needs_company = origin == StepOrigin::kUnknown && has_word(prefix, kLoneCopyWords);
}

void drop_lone_copies(std::vector<Candidate>& candidates) {
  std::map<std::string_view, int> counts;
  for (const Candidate& each : candidates) {
    if (each.may_be_a_step && each.state >= StepState::kUnmarked) ++counts[prefix_of(each.final_name)];
  }
  for (Candidate& each : candidates) {
    if (each.needs_company && counts[prefix_of(each.final_name)] < 2) each.may_be_a_step = false;
  }
}

// Prefers plain numbers, and then a usual prefix.
std::string prefix_among(const std::vector<Candidate>& candidates) {
  std::set<std::tuple<bool, bool, std::string_view>> ranked;
  for (const Candidate& each : candidates) {
    const std::string_view prefix = prefix_of(each.final_name);
    const bool counts =
        each.state >= StepState::kUnmarked || (each.state != StepState::kNoStep && is_usual_prefix(prefix));
    if (each.may_be_a_step && counts)
      ranked.emplace(each.state != StepState::kFinished, !is_usual_prefix(prefix), prefix);
  }
  return ranked.empty() ? "" : std::string(std::get<2>(*ranked.begin()));
}

}  // namespace

std::optional<std::int64_t> step_number(std::string_view name) {
  return parse_index(name.substr(prefix_of(name).size()));
}

bool is_item(const Location& folder) {
  return (folder / kTreeFile).is_file() || (folder / kAggregateFile).is_file() ||
         (folder / ocdbt::kManifestFile).is_file();
}

bool is_main_item_name(std::string_view name) { return std::ranges::count(kMainItems, name) > 0; }

bool is_side_item_name(std::string_view name) { return std::ranges::count(kSideItems, name) > 0; }

bool is_handler_file(std::string_view name) {
  return name == kCommitMarker || name == "metadata" || name == "metrics" ||
         (name.starts_with("process_") && name.ends_with(".json") && name.find('/') == std::string::npos);
}

bool is_usual_prefix(std::string_view prefix) { return std::ranges::count(kUsualPrefixes, prefix) > 0; }

bool may_name_a_step(std::string_view name) {
  return step_number(name) && !has_word(prefix_of(name), kCopyWords);
}

std::optional<std::set<std::string>> declared_items(const Location& step) {
  const nlohmann::json fields = step_fields(step);
  const nlohmann::json handlers =
      fields.is_object() ? fields.value("item_handlers", nlohmann::json()) : nullptr;
  if (!handlers.is_object() || handlers.empty()) return std::nullopt;
  std::set<std::string> names;
  for (const auto& handler : handlers.items()) names.insert(handler.key());
  return names;
}

std::vector<Item> list_items(const Location& step) {
  std::vector<Item> items;
  if (is_item(step)) return items;
  std::optional<std::set<std::string>> declared;
  for (const Entry& entry : step.list()) {
    if (!entry.is_folder || is_temporary(entry.name) || entry.name == kLostAndFound) continue;
    const Location folder = step / entry.name;
    const bool is_tree = is_item(folder);
    if (!is_tree && !(is_side_item_name(entry.name) && has_files_of_a_handler(folder))) {
      if (!declared) declared = declared_items(step).value_or(std::set<std::string>());
      if (declared->empty() ? !has_files_of_a_handler(folder) : !declared->contains(entry.name)) continue;
    }
    items.push_back({entry.name, is_tree});
  }
  return items;
}

StepOrigin origin_of(const Location& step) {
  if (is_item(step)) return StepOrigin::kNoManager;
  for (const Item& item : list_items(step)) {
    if (!item.is_tree) continue;
    const Location folder = step / item.name;
    if ((folder / kStepFile).is_file() && !(step / kStepFile).is_file()) return StepOrigin::kNoManager;
    const Sidecar sidecar = unless_damaged([&] { return read_sidecar(folder / kSidecarFile); });
    if (sidecar.files.empty() || !sidecar.is_complete() || (folder / kStepFile).is_file()) continue;
    // Orbax's manager has made the step around an item of ours.
    if (sidecar.find(std::string(kInStep) + kStepFile) == nullptr && sidecar.find(kStepFile) == nullptr)
      continue;
    const auto name = sidecar.model.find(kStepName);
    return name != sidecar.model.end() && name->second == step.name() ? StepOrigin::kOurManager
                                                                      : StepOrigin::kNoManager;
  }
  return StepOrigin::kUnknown;
}

StepState state_of(const Location& step) {
  // In a bucket, one listing answers what would take three requests.
  const bool is_remote = step.store->traits().is_remote;
  const std::vector<Entry> entries = is_remote ? list_if_present(step) : std::vector<Entry>();
  const auto has = [&](std::string_view name) {
    return is_remote ? std::ranges::count(entries, name, &Entry::name) > 0 : (step / name).is_file();
  };
  const Flagged flag = has(kUnfinishedSuffix) ? flag_in(step) : Flagged::kNo;
  if (flag == Flagged::kUnfinished) return StepState::kInterrupted;
  if (has(kRetiredMarker) && !has(kStepFile)) return StepState::kNoStep;
  // A marker alone does not count: a writer that had lost the destination may leave one.
  if (has(kCommitMarker) && (has(kStepFile) || has_trace_of_a_step(step))) return StepState::kFinished;
  // A conversion flags the folder above its one step.
  if (flag != Flagged::kNo || (step.name() == "0" && is_flagged(step.parent())))
    return StepState::kInterrupted;
  if (!has_trace_of_a_step(step)) return StepState::kNoStep;
  return step.store->traits().renames && !lacks_commit_time(step) ? StepState::kFinished
                                                                  : StepState::kUnmarked;
}

Steps list_steps(const Location& run, const std::optional<std::string>& prefix,
                 const std::set<std::int64_t>& left_out) {
  std::vector<Candidate> candidates;
  for (const Entry& entry : list_if_present(run)) {
    const std::string final_name = entry.name.substr(0, entry.name.find(kUnfinishedSuffix));
    const std::optional<std::int64_t> number = step_number(final_name);
    if (entry.is_folder && number && (is_temporary(entry.name) || !left_out.contains(*number)))
      candidates.push_back({entry.name, final_name, *number});
  }
  parallel_for(candidates.size(), requests_in_flight(run), [&](std::size_t i) {
    try {
      examine(run, candidates[i]);
    } catch (const Error& error) {
      // Retention may take a step away at any moment.
      if (error.kind() != Error::Kind::kIo ||
          ((run / candidates[i].name).stat() && !is_flagged(run / candidates[i].name)))
        throw;
      candidates[i].state = StepState::kNoStep;
    }
  });
  std::ranges::sort(candidates, natural_less, &Candidate::name);
  drop_lone_copies(candidates);
  Steps steps{prefix.value_or(prefix_among(candidates))};
  for (const Candidate& each : candidates) {
    const std::string_view own_prefix = prefix_of(each.final_name);
    const bool is_finished = each.state == StepState::kFinished;
    if (each.state == StepState::kNoStep) continue;
    if (!each.may_be_a_step || own_prefix != steps.prefix) {
      const bool is_rival =
          each.may_be_a_step && is_usual_prefix(own_prefix) == is_usual_prefix(steps.prefix);
      if (is_finished) (is_rival ? steps.rivals : steps.others).push_back(each.name);
    } else if (is_finished) {
      if (!steps.finished.emplace(each.number, run / each.name).second) steps.rivals.push_back(each.name);
    } else {
      (each.state == StepState::kUnmarked ? steps.unmarked : steps.interrupted)
          .emplace(each.number, run / each.final_name);
      steps.unfinished.push_back(each.name);
    }
  }
  return steps;
}

}  // namespace tensorferry::orbax
