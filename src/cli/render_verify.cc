// Formats the reports of `verify` and `generate`.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "cli/render.h"
#include "cli/screen.h"
#include "cli/table.h"
#include "core/box.h"
#include "core/text.h"
#include "ops/verify/plot.h"

namespace tensorferry::cli {
namespace {

constexpr std::size_t kMostTensors = 12;

std::string figure(const char* name, double value, const std::optional<double>& limit) {
  return fmt::format("  {:<20}{:<11.3g}{}\n", name, value, limit ? fmt::format("limit {:.3g}", *limit) : "");
}

// Returns one line of bars, and below it a mark for each bar that exceeds its limit.
std::string chart(const VerifyReport& report) {
  constexpr std::array kHeights{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  const std::vector<Bar> bars = bars_of(report);
  const std::int64_t together = ceil_div(std::ssize(bars), static_cast<std::int64_t>(page_columns()) - 16);
  std::string line;
  std::string marks;
  for (std::int64_t first = 0; first < std::ssize(bars); first += together) {
    const auto column = std::span(bars).subspan(first, std::min(together, std::ssize(bars) - first));
    line +=
        kHeights.at(std::lround(std::ranges::max(column, {}, &Bar::height).height * (kHeights.size() - 1)));
    marks += std::ranges::any_of(column, &Bar::is_bad) ? '^' : ' ';
  }
  marks.erase(marks.find_last_not_of(' ') + 1);
  return fmt::format("  {:<10}{}\n{}", report.blocks.empty() ? "by token" : "by layer", line,
                     marks.empty() ? "" : fmt::format("{:12}{}\n", "", marks));
}

std::string culprit(const VerifyReport& report) {
  if (report.first_bad_block.empty()) return {};
  std::string text = "the first to go wrong is the " + report.first_bad_block;
  if (report.first_bad_layer) {
    text = fmt::format("the first to go wrong is layer {}{}", *report.first_bad_layer,
                       report.first_bad_block == "layer" ? "" : ", in its " + report.first_bad_block);
  }
  const auto bad = std::ranges::find_if(
      report.blocks, [](const BlockError& block) { return !(block.error <= block.limit); });
  if (bad != report.blocks.end())
    text += fmt::format(": off by {:.3g} of the hidden state, limit {:.3g}", bad->error, bad->limit);
  Table table;
  for (const Difference& tensor : report.differing) {
    table.add(tensor.name, fmt::format("{} of {} differ, max abs {:.3g}", fmt::group_digits(tensor.values),
                                       counted(tensor.total, "value"), tensor.max_abs));
  }
  return text + "\n" + table.plain(kMostTensors);
}

}  // namespace

std::string render(const VerifyReport& report) {
  return fmt::format("{} {} {} ({}, {}, in {})\n", printable(report.path),
                     report.ok ? "agrees with" : "does not agree with", printable(report.reference),
                     printable(report.family), counted(report.tokens, "token"), report.precision) +
         figure("largest difference", report.max_abs, report.abs_limit) +
         figure("largest KL", report.max_kl, report.kl_limit) +
         fmt::format("  {:<20}top 1: {:.1f}%, top 5: {:.1f}%\n", "agreement", 100 * report.top1,
                     100 * report.top5) +
         (report.rounding.empty() ? "" : fmt::format("  the limits allow for {}\n", report.rounding)) +
         chart(report) + culprit(report);
}

std::string render(const GenerateReport& report) {
  return fmt::format(
      "{} in {:.2f} s{}{}\n", counted(std::ssize(report.ids), "token"), report.seconds,
      report.ids.size() > 1 ? fmt::format(", {:.1f} tokens/s after the first", report.tokens_per_second) : "",
      report.stopped ? "; the last is a stop token" : "");
}

}  // namespace tensorferry::cli
