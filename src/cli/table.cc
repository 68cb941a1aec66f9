#include "cli/table.h"

#include <fmt/core.h>

#include <algorithm>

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
  constexpr std::size_t kWidest = 80;
  const std::size_t shown = names_.size() <= most + 1 ? names_.size() : most;
  std::size_t width = 0;
  for (std::size_t i = 0; i < shown; ++i) width = std::clamp(names_[i].size(), width, kWidest);
  std::string text;
  for (std::size_t i = 0; i < shown; ++i) {
    text += details_[i].empty() ? fmt::format("  {}\n", printable(names_[i]))
                                : fmt::format("  {:{}}  {}\n", printable(names_[i]),
                                              std::max<std::size_t>(width, 1), details_[i]);
  }
  if (shown < names_.size()) text += fmt::format("  and {} more (--json lists all)\n", names_.size() - shown);
  return text;
}

std::string wrapped(const std::vector<std::string>& words, std::string_view ending) {
  constexpr std::size_t kColumns = 96;
  std::string text;
  std::string line = " ";
  for (const std::string& word : words) {
    if (line.size() > 1 && line.size() + word.size() >= kColumns) {
      text += fmt::format("{}{}\n", line, ending);
      line = " ";
    }
    line += " " + word;
  }
  return text + line + "\n";
}

}  // namespace tensorferry::cli
