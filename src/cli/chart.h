// Draws a small bar chart as text.
#pragma once
#include <cstdint>
#include <string>
#include <vector>

namespace tensorferry::cli {

struct ChartBar {
  std::int64_t position;  // its label, such as the number of a layer
  double value;
};

// Returns the title and the bars, on a logarithmic scale that is written beside them. A zero has no bar, and
// NaN and Inf are drawn as `!`. Where the bars do not fit the page, a column shows the largest of several.
[[nodiscard]] std::string bar_chart(const std::string& title, const std::vector<ChartBar>& bars);

}  // namespace tensorferry::cli
