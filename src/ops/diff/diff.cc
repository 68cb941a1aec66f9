#include "ops/diff/diff.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <mutex>

#include "core/error.h"
#include "core/lists.h"
#include "core/stop.h"
#include "core/text.h"
#include "engine/run.h"
#include "engine/slab_sink.h"
#include "format/any/open.h"
#include "format/orbax/folders.h"
#include "kernel/values.h"
#include "match/match.h"
#include "ops/diff/comparable.h"

namespace tensorferry {
namespace {

double distance(double a, double b) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  return std::isnan(a - b) ? HUGE_VAL : std::abs(a - b);
}

class DiffSink final : public SlabSink {
 public:
  // The tensors come in pairs, and `results` has an entry for each pair.
  DiffSink(std::vector<Tensor> pairs, const DiffOptions& options, std::vector<Difference>& results)
      : SlabSink(std::move(pairs), 2), options_(options), results_(results) {}

  Bytes encode(std::int64_t number, MutableBytes buffer) override {
    const Unit pair = unit(number);
    const Difference found = compare(pair.segments[0], pair.segments[1], buffer);
    const std::scoped_lock lock(mutex_);
    Difference& result = results_[pair.segments[0].tensor / 2];
    result.values += found.values;
    result.max_abs = std::max(result.max_abs, found.max_abs);
    result.max_rel = std::max(result.max_rel, found.max_rel);
    return {};
  }

 private:
  [[nodiscard]] Difference compare(const Segment& first, const Segment& second, MutableBytes buffer) const {
    const DType type_a = tensors()[first.tensor].dtype();
    const DType type_b = tensors()[second.tensor].dtype();
    const MutableBytes a = data_of(first, buffer);
    const MutableBytes b = data_of(second, buffer);
    clear_unused_bits(a, type_a);
    clear_unused_bits(b, type_b);
    Difference found;
    if (type_a == type_b && std::memcmp(a.data(), b.data(), a.size()) == 0) return found;
    const bool by_bits = type_a == type_b && !options_.atol && !options_.rtol;
    const std::int64_t size = size_of(type_a);
    for (std::int64_t i = 0, count = volume(first.box.shape); i < count; ++i) {
      if (type_a == type_b && std::memcmp(&a[i * size], &b[i * size], size) == 0) continue;
      const auto [real_a, imaginary_a] = value_at(a.data(), type_a, i);
      const auto [real_b, imaginary_b] = value_at(b.data(), type_b, i);
      const double gap = std::max(distance(real_a, real_b), distance(imaginary_a, imaginary_b));
      const double scale = std::max(std::abs(real_b), std::abs(imaginary_b));
      if (by_bits || std::isinf(gap) || gap > options_.atol.value_or(0) + options_.rtol.value_or(0) * scale)
        ++found.values;
      found.max_abs = std::max(found.max_abs, gap);
      if (gap > 0) found.max_rel = std::max(found.max_rel, std::isinf(gap) ? gap : gap / scale);
    }
    return found;
  }

  const DiffOptions& options_;
  std::vector<Difference>& results_;
  std::mutex mutex_;
};

std::string describe(const Leaf& leaf) {
  if (leaf.tensor) return format_type(leaf.tensor.dtype(), leaf.tensor.shape());
  return leaf.kind == Leaf::Kind::kString ? fmt::format("\"{}\"", printable(leaf.text.substr(0, 60)))
                                          : kind_name(leaf.kind);
}

bool has_several_steps(const Location& where) {
  return where.is_folder() && orbax::list_steps(orbax::run_in(where)).finished.size() > 1;
}

// --step picks from a run. Beside a run, a checkpoint that has just one step is taken as it is.
Checkpoint open_side(const Location& where, const Location& other, Selection selection) {
  if (holds_safetensors(where)) return open_checkpoint(where);
  if (selection.step && !has_several_steps(where) && has_several_steps(other)) selection.step.reset();
  Checkpoint side = open_checkpoint(where, selection);
  if (side.is_whole_step && !side.other_items.empty())
    side.notes.push_back("other items of this step, which are not compared: " + listed(side.other_items));
  return side;
}

}  // namespace

void compare_values(std::vector<Tensor> pairs, const DiffOptions& options, std::vector<Difference>& results) {
  DiffSink sink(std::move(pairs), options, results);
  run(sink, make_plan(sink, options.resources), options.resources);
}

DiffReport diff(const std::string& a, const std::string& b, const DiffOptions& options) {
  if (!(options.atol.value_or(0) >= 0 && options.rtol.value_or(0) >= 0))
    throw invalid("a tolerance is a number, and not negative");
  const StopScope stop(options.resources.cancel);
  Checkpoint first = open_side(locate(a), locate(b), options.selection);
  Checkpoint second = open_side(locate(b), locate(a), options.selection);
  DiffReport report{.a = first.location.path, .b = second.location.path, .notes = first.notes};
  append(report.notes, second.notes);
  const Comparable trees = make_comparable(std::move(first), std::move(second), options.model);
  append(report.notes, trees.notes);

  Match pairs = match(trees.a, trees.b);
  for (const std::size_t i : pairs.surplus) report.only_in_a.push_back(join(trees.a[i].path));
  for (const std::size_t i : pairs.missing) report.only_in_b.push_back(join(trees.b[i].path));
  append(pairs.matched, pairs.misshapen);
  report.compared = std::ssize(pairs.matched);

  std::vector<Tensor> tensors;
  std::vector<Difference> results;
  for (const Match::Pair& pair : pairs.matched) {
    const Leaf& left = trees.a[pair.found];
    const Leaf& right = trees.b[pair.expected];
    const auto contrast = [&] { return describe(left) + " against " + describe(right); };
    if (left.tensor && right.tensor && left.tensor.shape() == right.tensor.shape()) {
      const bool types_differ = left.tensor.dtype() != right.tensor.dtype() && !options.atol && !options.rtol;
      results.push_back({join(left.path), types_differ ? contrast() : "", 0, volume(left.tensor.shape())});
      tensors.insert(tensors.end(), {left.tensor, right.tensor});
    } else if (left.tensor || left.kind != right.kind || left.text != right.text) {
      report.differing.push_back({join(left.path), contrast()});
    }
  }

  append(report.notes, survey(tensors));
  compare_values(std::move(tensors), options, results);
  std::ranges::stable_sort(results, std::greater<>(), &Difference::max_abs);
  for (Difference& result : results) {
    report.max_abs = std::max(report.max_abs, result.max_abs);
    if (result.reason.empty() && result.values > 0) result.reason = "values";
    if (!result.reason.empty()) report.differing.push_back(std::move(result));
  }
  report.equal = report.differing.empty() && report.only_in_a.empty() && report.only_in_b.empty();
  return report;
}

}  // namespace tensorferry
