#include "ops/convert/average.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/parallel.h"
#include "core/text.h"
#include "engine/budget.h"
#include "engine/compare.h"
#include "engine/side_reads.h"
#include "engine/spill.h"
#include "format/any/open.h"
#include "format/orbax/folders.h"
#include "lora/adapter.h"
#include "match/diagnosis.h"
#include "maxtext/paths.h"
#include "store/machine.h"
#include "view/lower.h"
#include "view/mean.h"
#include "weights/drop.h"

namespace tensorferry {
namespace {

// Each thread holds a file of every step open.
constexpr std::int64_t kMaxAveragedSteps = 256;
// Beside the computing threads, about this many read remote chunks as they arrive.
constexpr int kAveragingRemoteReaders = 8;

std::vector<std::int64_t> last_steps(const Location& run, const orbax::Steps& steps, std::int64_t count,
                                     const std::optional<std::int64_t>& up_to) {
  std::vector<std::int64_t> numbers;
  for (const auto& [number, folder] : steps.finished) {
    if (number < up_to.value_or(INT64_MAX)) numbers.push_back(number);
  }
  if (up_to) numbers.push_back(*up_to);
  if (std::ssize(numbers) < count) {
    throw invalid("--average last:{} needs {}, and {} has {}{}: {}", count, counted(count, "finished step"),
                  run.shown(), numbers.size(), up_to ? fmt::format(" up to step {}", *up_to) : "",
                  fmt::join(numbers, ", "));
  }
  return {numbers.end() - count, numbers.end()};
}

std::vector<std::int64_t> chosen_steps(const Location& run, const ConvertOptions& options) {
  const StepList list = parse_step_list(options.average);
  const orbax::Steps steps = run.is_folder() ? orbax::list_steps(orbax::run_in(run)) : orbax::Steps();
  if (steps.finished.empty()) {
    std::ignore = open_checkpoint(run, {.any_item = true});  // Its error says more, if it has one.
    throw advise(invalid("--average takes the steps of a run, and {} is one checkpoint", run.shown()), {},
                 "give the folder that holds the steps");
  }
  const std::optional<std::int64_t>& step = options.selection.step;
  if (list.last > 0) return last_steps(run, steps, list.last, step);
  if (step && step != list.numbers.back())
    throw invalid("--average names the steps, so --step {} cannot choose another", *step);
  return list.numbers;
}

// Returns what shows that the steps hold different models, or an empty string.
std::string other_model(const Checkpoint& step, const Checkpoint& newest) {
  const ConversionRecord theirs = ConversionRecord::read(step.provenance);
  const ConversionRecord ours = ConversionRecord::read(newest.provenance);
  if (!theirs.run_flags.empty() && !ours.run_flags.empty() && theirs.run_inexact != ours.run_inexact)
    return "MaxText's flags";
  if (!step.files.contains(kConfigFile) || !newest.files.contains(kConfigFile)) return "";
  const Value config = load_config(step.files.at(kConfigFile));
  if (config == load_config(newest.files.at(kConfigFile))) return "";
  const std::optional<ResolvedModel> resolved = model_if_known(newest, {});
  return resolved && computes_same(resolved->model, config) ? "" : kConfigFile;
}

void require_one_model(const Checkpoint& step, const Checkpoint& newest, const Allowances& allow) {
  const Forms ours = ConversionRecord::read(newest.provenance).choices;
  const Forms theirs = ConversionRecord::read(step.provenance).choices;
  const std::optional<ResolvedModel> resolved = ours == theirs ? std::nullopt : model_if_known(newest, {});
  for (const auto& [choice, unused] : resolved ? resolved->model.hidden_choices() : Forms()) {
    if (!ours.contains(choice) || !theirs.contains(choice) || ours.at(choice) == theirs.at(choice)) continue;
    throw mismatch("they have the {} orderings `{}` and `{}`", printable(choice),
                   printable(theirs.at(choice)), printable(ours.at(choice)));
  }
  if (const std::string what = allow.mismatch ? "" : other_model(step, newest); !what.empty()) {
    throw advise(mismatch("they are different models, as {} shows", what), {},
                 "to average them all the same, under the newest step's config, add --allow mismatch");
  }
}

bool is_averaged(const Leaf& leaf) {
  return leaf.kind == Leaf::Kind::kArray && is_wide_float(leaf.tensor.dtype()) && leaf.tensor.bytes() > 0 &&
         role_of(leaf) != Role::kQuantization;
}

// Returns whether the leaf may hold weights that have no mean, as opposed to a counter or a random key.
bool holds_codes(const Leaf& leaf, Use use) {
  if (leaf.kind != Leaf::Kind::kArray || is_wide_float(leaf.tensor.dtype()) || !is_in_model(use))
    return false;
  return leaf.tensor.rank() > 1 || leaf.tensor.dtype() >= DType::kFloat4E2m1fn;
}

class Averager {
 public:
  Averager(Checkpoint& newest, ConvertOptions& options)
      : newest_(newest),
        options_(options),
        side_reads_(std::make_shared<SideReads>(options.resources.scratch)) {}

  Averaged run(std::vector<Checkpoint> earlier) && {
    out_.left_out = leave_out_optimizer(newest_.tree, "optimizer state, which does not belong to a mean");
    // The translation drops and reports these, and the earlier steps need not have them.
    Tree wanted = newest_.tree;
    drop_tensors(wanted, options_.drop);
    const std::vector<Use> uses = classify(wanted);
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      const bool is_shared = is_averaged(wanted[i]) || holds_codes(wanted[i], uses[i]);
      (is_shared ? shared_ : rest_).push_back(wanted[i]);
    }
    terms_.resize(shared_.size());
    for (Checkpoint& step : earlier) {
      out_.steps.push_back(step.step.value_or(0));
      out_.earlier_items.push_back(step.location);
      naming(fmt::format("cannot average the steps {} and {} of {}", out_.steps.back(),
                         newest_.step.value_or(0), newest_.step_folder.parent().shown()),
             [&] { add_step(step); });
      step = {};
    }
    out_.steps.push_back(newest_.step.value_or(0));
    if (!earlier.empty()) replace_weights();
    report();
    return std::move(out_);
  }

 private:
  // One step's part in a mean.
  struct Term {
    Tensor tensor;
    bool is_stored = true;  // otherwise it is a view that rearranges the step's layers
  };

  void add_step(Checkpoint& step) {
    require_one_model(step, newest_, options_.model.allow);
    Tree tree = std::move(step.tree);
    std::ignore = leave_out_optimizer(tree, "");
    drop_tensors(tree, options_.drop);
    const std::optional<Layout> layout = layout_of(newest_.tree);
    const bool is_rearranged = layout && layout_of(tree).value_or(*layout) != layout;
    if (is_rearranged) tree = in_layout(std::move(tree), *layout);
    const std::vector<Use> uses = classify(tree);
    Tree found;
    for (std::size_t i = 0; i < tree.size(); ++i) {
      if (is_averaged(tree[i]) || holds_codes(tree[i], uses[i])) found.push_back(std::move(tree[i]));
    }
    // A run may have been resumed by a trainer that wraps the weights otherwise.
    const Match pairs = match(found, shared_, {canonical_path});
    if (!pairs.ok()) throw about("their tensors differ", diagnose(found, shared_, pairs).error());
    for (const Match::Pair& pair : pairs.matched) {
      const Leaf& theirs = found[pair.found];
      const Leaf& ours = shared_[pair.expected];
      if (is_averaged(theirs) && is_averaged(ours)) {
        terms_[pair.expected].push_back({theirs.tensor, !is_rearranged});
      } else if (theirs.tensor.dtype() != ours.tensor.dtype() ||
                 !same_bits({theirs.tensor, ours.tensor}, options_.resources)) {
        throw advise(invalid("{} differs between them, and {} has no mean", printable(ours.path),
                             name_of((is_averaged(ours) ? theirs : ours).tensor.dtype())),
                     {}, "average weights that are not quantized, or leave the tensor out with --drop");
      }
    }
  }

  // A run may have been resumed in the other layout.
  Tree in_layout(Tree tree, Layout layout) {
    const std::optional<LayerPlan> known = plan_of(model_if_known(newest_, options_.model));
    for (Leaf& leaf : tree) {
      if (leaf.tensor) leaf.tensor = with_random_access(leaf.tensor);
    }
    FlatTree flat = flatten_layers(std::move(tree), known);
    if (!flat.plan) flat.plan = flatten_layers(newest_.tree, known).plan;
    if (!flat.plan) {
      throw advise(invalid("their layouts differ, and their trees do not tell how the layers are arranged"),
                   {}, "say which model it is with --model or --config");
    }
    return place_layers(std::move(flat.tree), *flat.plan, layout);
  }

  Tensor with_random_access(const Tensor& array) {
    const Source& source = source_of(array);
    if (source.access() == Source::Access::kRandom && !source.is_remote()) return array;
    out_.scratch_bytes += array.bytes();
    through_scratch_.insert(source.name());
    return decoded_once(array, options_.resources.scratch);
  }

  // The chunks are those of most steps. A run that was resumed on another mesh has others too.
  Tensor mean_of(const std::vector<Term>& terms) {
    const auto has_cell = [](const Term& term, const Shape& cell) {
      return term.is_stored && source_of(term.tensor).grid().cell == cell;
    };
    std::map<Shape, int> counts;
    Shape cell;
    for (const Term& term : terms) {
      if (!term.is_stored) continue;
      const Shape& own = source_of(term.tensor).grid().cell;
      if (const int count = ++counts[own]; count >= counts[cell]) cell = own;
    }
    std::vector<Tensor> arrays;
    std::int64_t cost = 0;
    for (const Term& term : terms) {
      if (!has_cell(term, cell)) {
        arrays.push_back(rechunked(term.is_stored ? with_random_access(term.tensor) : term.tensor, cell));
      } else if (&term == &terms.back()) {
        arrays.push_back(term.tensor);
      } else {
        cost += SideReads::cost_of(source_of(term.tensor));
        arrays.push_back(SideReads::limited(term.tensor, side_reads_));
      }
    }
    side_read_bytes_ = std::max(side_read_bytes_, cost);
    largest_chunk_ = std::max(largest_chunk_, cost > 0 ? source_of(arrays.back()).chunk_bytes() : 0);
    return mean(arrays);
  }

  void replace_weights() {
    std::map<Path, Tensor> means;
    for (std::size_t i = 0; i < shared_.size(); ++i) {
      if (terms_[i].empty()) continue;
      terms_[i].push_back({shared_[i].tensor});
      means[shared_[i].path] = mean_of(std::exchange(terms_[i], {}));
    }
    if (means.empty()) throw invalid("{} holds no floats to average", newest_.location.shown());
    for (Leaf& leaf : newest_.tree) {
      if (const auto found = means.find(leaf.path); found != means.end()) leaf.tensor = found->second;
    }
    newest_.provenance.merge(ConversionRecord{.rounded = true}.write());
    share_memory();
    allow_many_open_files();
  }

  // The engine keeps at least half of the budget. Side reads that do not fit the rest go through scratch.
  void share_memory() {
    const Budget budget = budget_of(options_.resources);
    const std::int64_t steps = std::ssize(out_.steps);
    const int readers =
        budget.threads + (newest_.location.store->traits().is_remote ? kAveragingRemoteReaders : 0);
    const std::int64_t windows = readers * mean_reader_bytes(steps);
    const std::int64_t wanted = windows + readers * side_read_bytes_;
    out_.memory_bytes = std::min(wanted, budget.memory_bytes / 2);
    side_reads_->allow(std::max<std::int64_t>(out_.memory_bytes - windows, 0));
    if (wanted > out_.memory_bytes && side_read_bytes_ > 0) {
      out_.scratch_bytes += readers * (steps - 1) * largest_chunk_;
      out_.notes.push_back(
          fmt::format("the chunks of {} do not fit the budget side by side, so some go through the scratch "
                      "folder: more --memory is faster",
                      counted(steps, "step")));
    }
    options_.resources.memory = budget.memory_bytes - out_.memory_bytes;
    options_.resources.threads = budget.threads;
  }

  void report() {
    for (const std::string& name : through_scratch_) out_.detours.push_back({name, 1, true});
    if (!through_scratch_.empty())
      out_.notes.emplace_back(
          "some steps have other chunks or another layout, and go through the scratch folder");
    std::vector<std::string> names;
    for (const Leaf& leaf : rest_) {
      if (leaf.tensor) names.push_back(join(leaf.path));
    }
    if (!names.empty() && out_.steps.size() > 1)
      out_.notes.push_back(
          fmt::format("not averaged, but as in step {}: {}", out_.steps.back(), listed(names, 3)));
  }

  Checkpoint& newest_;
  ConvertOptions& options_;
  std::shared_ptr<SideReads> side_reads_;
  Tree shared_;                           // the newest step's leaves that every step must have
  Tree rest_;                             // those that are taken from it alone
  std::vector<std::vector<Term>> terms_;  // for each of `shared_`, oldest first
  std::int64_t side_read_bytes_ = 0;      // the most that one reader of a mean holds in side reads
  std::int64_t largest_chunk_ = 0;        // the largest that is a side read
  std::set<std::string> through_scratch_;
  Averaged out_;
};

}  // namespace

StepList parse_step_list(const std::string& text) {
  constexpr std::string_view kLast = "last:";
  const auto malformed = [&] {
    return invalid("--average takes steps between commas, or last:N with N from 1, not '{}'",
                   printable(text));
  };
  StepList list;
  if (text.starts_with(kLast)) {
    list.last = parse_index(text.substr(kLast.size())).value_or(0);
    if (list.last == 0) throw malformed();
  } else {
    for (std::string word : split(text, ',')) {
      word.erase(0, word.find_first_not_of(' '));
      const std::optional<std::int64_t> number = parse_index(word);
      if (!number) throw malformed();
      list.numbers.push_back(*number);
    }
  }
  std::ranges::sort(list.numbers);
  if (const auto twice = std::ranges::adjacent_find(list.numbers); twice != list.numbers.end())
    throw invalid("--average names step {} twice", *twice);
  if (std::max(list.last, std::ssize(list.numbers)) > kMaxAveragedSteps)
    throw invalid("--average takes at most {} steps", kMaxAveragedSteps);
  return list;
}

std::vector<Checkpoint> open_averaged_steps(const Location& run, ConvertOptions& options) {
  const std::vector<std::int64_t> numbers = chosen_steps(run, options);
  std::vector<Checkpoint> steps(numbers.size());
  parallel_for(steps.size(), requests_in_flight(run), [&](std::size_t i) {
    steps[i] = open_checkpoint(run, {numbers[i], options.selection.item});
    if (lora::content_of(steps[i]) == lora::Content::kNoAdapter) return;
    throw advise(
        invalid("cannot average {}: it holds LoRA factors, and the mean of factors does not give the "
                "mean of the models",
                steps[i].location.shown()),
        {},
        "merge each step into its base as a step of a new run, and average that run:\n"
        "  tensorferry convert BASE merged/STEP --adapter RUN/STEP --to orbax --dtype float32");
  });
  options.average = fmt::to_string(fmt::join(numbers, ","));
  return steps;
}

Averaged average_steps(std::vector<Checkpoint> earlier, Checkpoint& newest, ConvertOptions& options) {
  return Averager(newest, options).run(std::move(earlier));
}

}  // namespace tensorferry
