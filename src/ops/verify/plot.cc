#include "ops/verify/plot.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace tensorferry {
namespace {

// The scale's ends, as powers of ten.
constexpr int kLowest = -8;
constexpr int kHighest = 1;

// The chart's frame, in pixels.
constexpr double kLeft = 60;
constexpr double kWidth = 720;
constexpr double kBottom = 330;
constexpr double kHeight = 270;

double height_of(double error) {
  return std::isnan(error) ? 1 : std::clamp((std::log10(error) - kLowest) / (kHighest - kLowest), 0.0, 1.0);
}

std::string text_at(double x, double y, const char* anchor, const std::string& text) {
  return fmt::format("<text x='{:.1f}' y='{:.1f}' text-anchor='{}'>{}</text>\n", x, y, anchor, text);
}

std::string line_at(double x, double width, double height, const char* colour) {
  return fmt::format("<path d='M{:.1f} {:.1f}h{:.1f}' stroke='{}'/>\n", x, kBottom - height * kHeight, width,
                     colour);
}

}  // namespace

std::vector<Bar> bars_of(const VerifyReport& report) {
  std::vector<Bar> bars;
  for (const BlockError& block : report.blocks)
    bars.push_back({block.layer ? std::to_string(*block.layer) : "in", block.error, block.limit,
                    height_of(block.error)});
  if (!bars.empty()) return bars;
  for (const double error : report.max_abs_by_token)
    bars.push_back(
        {std::to_string(bars.size()), error, report.abs_limit.value_or(HUGE_VAL), height_of(error)});
  return bars;
}

// The SVG contains no name that was read from a file.
std::string plot_errors(const VerifyReport& report) {
  const bool by_layer = !report.blocks.empty();
  std::string svg =
      "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 800 380' font-family='sans-serif' "
      "font-size='12'>\n"
      "<rect width='800' height='380' fill='white'/>\n";
  svg +=
      text_at(kLeft, 24, "start",
              by_layer ? "Error of the hidden state, as a share of its length" : "Largest error of a logit");
  svg += text_at(kLeft, 42, "start",
                 fmt::format("The checkpoint {}. Black marks are the limits, and red bars are past them.",
                             report.ok ? "passes" : "fails"));
  for (int power = kLowest; power <= kHighest; ++power) {
    const double height = height_of(std::pow(10, power));
    svg += line_at(kLeft, kWidth, height, "#ddd") +
           text_at(kLeft - 6, kBottom - height * kHeight + 4, "end", fmt::format("1e{}", power));
  }
  const std::vector<Bar> bars = bars_of(report);
  const double step = kWidth / static_cast<double>(bars.size());
  double labelled = 0;
  for (std::size_t i = 0; i < bars.size(); ++i) {
    const Bar& bar = bars[i];
    const double x = kLeft + static_cast<double>(i) * step;
    const double height = std::max(bar.height * kHeight, 1.0);
    svg += fmt::format(
        "<rect x='{:.2f}' y='{:.1f}' width='{:.2f}' height='{:.1f}' fill='{}'><title>{} {}: "
        "{:.3g}</title></rect>\n",
        x + step / 10, kBottom - height, step * 0.8, height, bar.is_bad() ? "#c0392b" : "#4a7fb5", bar.label,
        by_layer ? report.blocks[i].block : "token", bar.error);
    if (std::isfinite(bar.limit)) svg += line_at(x, step, height_of(bar.limit), "black");
    if (x < labelled + 24 || (i > 0 && bar.label == bars[i - 1].label)) continue;
    svg += text_at(x + step / 2, kBottom + 16, "middle", bar.label);
    labelled = x;
  }
  return svg + text_at(kLeft + kWidth / 2, kBottom + 38, "middle", by_layer ? "layer" : "token") + "</svg>\n";
}

}  // namespace tensorferry
