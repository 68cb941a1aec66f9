// Formats the report of `steps`.
#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cli/render.h"
#include "core/json.h"
#include "core/text.h"

namespace tensorferry::cli {
namespace {

// Returns the numbers that were saved with the step, such as its loss.
std::string figures_of(const StepInfo& step) {
  constexpr std::size_t kMostFigures = 4;
  nlohmann::json fields = parse_json(step.metadata, "the metadata");
  fields.update(parse_json(step.metrics, "the metrics"));
  std::vector<std::string> figures;
  for (const auto& [name, value] : fields.items()) {
    if (value.is_number()) figures.push_back(fmt::format("{}={:.6g}", name, value.get<double>()));
  }
  return listed(figures, kMostFigures);
}

std::string time_of(const StepInfo& step) {
  constexpr double kYear10000 = 253'402'300'800;
  if (!step.finished) return "unfinished";
  if (!step.time || *step.time < 0 || *step.time >= kYear10000) return "finished";
  return fmt::format("{:%F %T} UTC", fmt::gmtime(static_cast<std::time_t>(*step.time)));
}

}  // namespace

std::string render(const StepsReport& report) {
  const auto finished = std::ranges::count(report.steps, true, &StepInfo::finished);
  const auto unfinished = std::ssize(report.steps) - finished;
  std::string text = fmt::format("{}: {}{}\n", printable(report.path), counted(finished, "finished step"),
                                 unfinished > 0 ? fmt::format(", {} unfinished", unfinished) : "");
  std::size_t digits = 1;
  std::size_t items = 1;
  for (const StepInfo& step : report.steps) {
    digits = std::max(digits, std::to_string(step.step).size());
    items = std::max(items, listed(step.items).size());
  }
  for (const StepInfo& step : report.steps) {
    std::string line =
        fmt::format("  {:>{}}  {:>10}  {:<23}  {:<{}}  {}", step.step, digits, format_bytes(step.bytes),
                    time_of(step), listed(step.items), items, figures_of(step));
    text += line.erase(line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

}  // namespace tensorferry::cli
