#include "cli/table.h"

#include <fmt/format.h>

#include <algorithm>

#include "cli/screen.h"
#include "core/text.h"
#include "match/fold.h"

namespace tensorferry::cli {

void Table::add(std::string name, std::string detail) {
  names_.push_back(std::move(name));
  details_.push_back(std::move(detail));
}

std::string Table::folded(std::size_t most) const {
  Table folds;
  for (Fold& fold : fold_names(names_, details_)) folds.add(std::move(fold.name), details_[fold.first]);
  return folds.plain(most);
}

std::string Table::plain(std::size_t most) const {
  const std::size_t shown = names_.size() <= most + 1 ? names_.size() : most;
  std::string text = section(0, shown, 0, terminal_columns(stdout).value_or(SIZE_MAX));
  if (shown < names_.size()) text += fmt::format("  and {} more (--json lists all)\n", names_.size() - shown);
  return text;
}

std::string Table::section(std::size_t first, std::size_t last, std::size_t shared,
                           std::size_t columns) const {
  constexpr std::size_t kMostPadding = 80;
  std::size_t names = 1;
  std::size_t details = 0;
  for (std::size_t i = first; i < last; ++i) {
    names = std::max(names, names_[i].size() - shared);
    details = std::max(details, details_[i].size());
  }
  if (shared > 0 && last == first + 1 && 2 + shared + names + 2 + details <= columns)
    return section(first, last, 0, columns);
  // Returns a row's name up to and including its next key, or an empty string if that is its last key.
  const auto parent = [&](std::size_t i) { return names_[i].substr(0, names_[i].find('/', shared) + 1); };
  const std::size_t indent = shared > 0 ? 4 : 2;
  const bool descends = indent + names + 2 + details > columns && details < columns / 2;

  std::string text;
  for (std::size_t start = first, end = first; start < last; start = end) {
    while (end < last && (!descends || parent(end) == parent(start))) ++end;
    if (descends && !parent(start).empty()) {
      text += section(start, end, parent(start).size(), columns);
      continue;
    }
    if (shared > 0) text += fmt::format("  {}\n", printable(names_[start].substr(0, shared)));
    std::size_t width = 1;
    for (std::size_t i = start; i < end; ++i)
      width = std::clamp(names_[i].size() - shared, width, kMostPadding);
    for (std::size_t i = start; i < end; ++i) {
      const std::string name = std::string(indent, ' ') + printable(names_[i].substr(shared));
      text +=
          details_[i].empty() ? name + "\n" : fmt::format("{:{}}  {}\n", name, indent + width, details_[i]);
    }
  }
  return text;
}

}  // namespace tensorferry::cli
