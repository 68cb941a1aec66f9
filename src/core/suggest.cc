#include <cctype>
#include <numeric>
#include <utility>

#include "core/text.h"

namespace tensorferry {
namespace {

// Returns the edit distance between `a` and `b`, ignoring case.
std::size_t distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const unsigned char from : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const bool same = std::tolower(from) == std::tolower(static_cast<unsigned char>(b[j - 1]));
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (same ? 0 : 1)}));
    }
  }
  return row.back();
}

}  // namespace

std::string suggest(std::string_view name, std::span<const std::string> known) {
  name = name.substr(0, 100);
  std::vector<std::pair<std::size_t, std::string>> near;
  for (const std::string& candidate : known) {
    const std::size_t edits = distance(name, candidate);
    const bool is_part = candidate.starts_with(name) || name.starts_with(candidate);
    if (is_part || edits <= std::max<std::size_t>(2, name.size() / 3)) near.emplace_back(edits, candidate);
  }
  if (near.empty()) return "there are " + listed(known, 64);
  std::ranges::sort(near);
  std::vector<std::string> names;
  for (std::size_t i = 0; i < std::min<std::size_t>(near.size(), 4); ++i) names.push_back(near[i].second);
  return "did you mean " + listed(names) + "?";
}

}  // namespace tensorferry
