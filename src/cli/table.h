// Lays out names and their descriptions for people.
#pragma once
#include <string>
#include <vector>

namespace tensorferry::cli {

// If the terminal is too narrow for the rows, a prefix that adjacent names share becomes a heading.
class Table {
 public:
  // `name` may come from a file. `detail` is already safe to print.
  void add(std::string name, std::string detail);

  // Folds rows that differ only in the numbers in their names into one, and returns at most `most` rows.
  [[nodiscard]] std::string folded(std::size_t most) const;
  [[nodiscard]] std::string plain(std::size_t most) const;

 private:
  // Formats the rows [first, last), with the first `shared` bytes of their names as the heading.
  [[nodiscard]] std::string section(std::size_t first, std::size_t last, std::size_t shared,
                                    std::size_t columns) const;

  std::vector<std::string> names_;
  std::vector<std::string> details_;
};

}  // namespace tensorferry::cli
