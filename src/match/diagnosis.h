// Explains why two trees differ, in place of a list of every path. All text is safe to print.
#pragma once
#include <string>
#include <vector>

#include "match/match.h"
#include "tensorferry/error.h"

namespace tensorferry {

// Holds one line for each Fold of tensors, with dtype and shape.
struct Differences {
  std::vector<std::string> missing, surplus, misshapen;
};

struct Diagnosis {
  std::string problem;   // "it has 2 layers, but the model has 3"
  std::string evidence;  // indented lines
  std::string cause;

  [[nodiscard]] Error error() const;
};

[[nodiscard]] Differences list_differences(const Tree& found, const Tree& expected, const Match& match);

// Returns a table for trees that hold the same weights under other names. It shows one weight as each tree
// has it, and the counts.
[[nodiscard]] std::string contrast(const Tree& found, const Tree& expected, const Match& match);

// Describes a `match` that is not ok(), with a cause only where the names and shapes show one. Bring both
// trees to one layer layout first, as restoring and converting do.
[[nodiscard]] Diagnosis diagnose(const Tree& found, const Tree& expected, const Match& match);

}  // namespace tensorferry
