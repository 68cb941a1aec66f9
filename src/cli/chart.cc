#include "cli/chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "cli/screen.h"
#include "core/box.h"

namespace tensorferry::cli {
namespace {

constexpr int kChartRows = 4;
constexpr std::int64_t kScaleColumns = 11;
constexpr std::array kEighths{" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};

// The rows span equal numbers of decades, and the top is a power of ten.
struct LogScale {
  explicit LogScale(const std::vector<ChartBar>& bars) {
    double least = HUGE_VAL;
    double most = 0;
    for (const ChartBar& bar : bars) {
      if (!std::isfinite(bar.value) || bar.value <= 0) continue;
      least = std::min(least, bar.value);
      most = std::max(most, bar.value);
    }
    if (most == 0) return;
    top = std::ceil(std::log10(most));
    const double decades = std::floor(top - std::log10(least)) + 1;
    per_row = decades <= 2 ? 0.5 : std::ceil(decades / kChartRows);
  }

  // Returns the value at the upper edge of `row`. The lowest row is 0, so -1 gives the bottom of the chart.
  [[nodiscard]] double above(int row) const { return std::pow(10, top - (kChartRows - 1 - row) * per_row); }

  [[nodiscard]] const char* cell(double value, int row) const {
    if (!std::isfinite(value)) return "!";
    if (value <= 0) return " ";
    const double rows = kChartRows - (top - std::log10(value)) / per_row;
    return kEighths.at(std::clamp<std::int64_t>(std::lround(8 * (rows - row)), row == 0 ? 1 : 0, 8));
  }

  double top = 0;
  double per_row = 1;
};

std::vector<ChartBar> at_most(const std::vector<ChartBar>& bars, std::int64_t columns) {
  const std::int64_t together = ceil_div(std::ssize(bars), columns);
  std::vector<ChartBar> fewer;
  for (std::int64_t i = 0; i < std::ssize(bars); ++i) {
    if (i % together == 0) fewer.push_back(bars[i]);
    if (std::isnan(bars[i].value) || bars[i].value > fewer.back().value) fewer.back().value = bars[i].value;
  }
  return fewer;
}

std::string without_trailing_spaces(std::string line) {
  line.erase(line.find_last_not_of(' ') + 1);
  return line + "\n";
}

}  // namespace

std::string bar_chart(const std::string& title, const std::vector<ChartBar>& bars) {
  if (bars.empty()) return "";
  const std::int64_t columns =
      std::max<std::int64_t>(static_cast<std::int64_t>(page_columns()) - kScaleColumns - 4, 8);
  const std::vector<ChartBar> shown = at_most(bars, columns);
  const std::int64_t width = std::clamp<std::int64_t>(columns / std::ssize(shown), 1, 3);
  const LogScale scale(shown);
  std::string text = title + "\n";
  for (int row = kChartRows - 1; row >= 0; --row) {
    std::string line = fmt::format("{:>{}.0e} ┤", scale.above(row), kScaleColumns - 2);
    for (const ChartBar& bar : shown) {
      for (std::int64_t i = 0; i < width; ++i) line += i < 2 ? scale.cell(bar.value, row) : " ";
    }
    text += without_trailing_spaces(line);
  }
  std::string labels;
  for (std::int64_t i = 0; i < std::ssize(shown); ++i) {
    if (i > 0 && (std::ssize(labels) >= i * width || i % (width == 3 ? 1 : 6 - width) != 0)) continue;
    labels.resize(i * width, ' ');
    labels += std::to_string(shown[i].position);
  }
  return text + fmt::format("{:>{}.0e} └{}\n", scale.above(-1), kScaleColumns - 2, labels);
}

}  // namespace tensorferry::cli
