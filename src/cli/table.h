// Lays out names and their descriptions for people.
#pragma once
#include <string>
#include <vector>

namespace tensorferry::cli {

// On a terminal that is too narrow for the rows, the keys that neighbours start with become a heading.
class Table {
 public:
  // `name` may come from a file. `detail` is already safe to print.
  void add(std::string name, std::string detail);

  // Rows that differ only in their names' numbers fold into one. Shows at most `most` rows.
  [[nodiscard]] std::string folded(std::size_t most) const;
  [[nodiscard]] std::string plain(std::size_t most) const;

 private:
  // The rows from `first` up to `last`, with the first `shared` bytes of their names as the heading.
  [[nodiscard]] std::string section(std::size_t first, std::size_t last, std::size_t shared,
                                    std::size_t columns) const;

  std::vector<std::string> names_;
  std::vector<std::string> details_;
};

}  // namespace tensorferry::cli
