// Lays out names and their descriptions for people.
#pragma once
#include <string>
#include <vector>

namespace tensorferry::cli {

class Table {
 public:
  // `name` may come from a file. `detail` is already safe to print.
  void add(std::string name, std::string detail);

  // Rows that differ only in their names' numbers fold into one. Shows at most `most` lines.
  [[nodiscard]] std::string folded(std::size_t most) const;
  [[nodiscard]] std::string plain(std::size_t most) const;

 private:
  std::vector<std::string> names_;
  std::vector<std::string> details_;
};

// Joins `words` into lines that start with two spaces. All but the last end in `ending`.
[[nodiscard]] std::string wrapped(const std::vector<std::string>& words, std::string_view ending = {});

}  // namespace tensorferry::cli
