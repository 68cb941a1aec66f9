// One account of why two trees differ, in place of a list of every path. All text is safe to print.
#pragma once
#include <string>
#include <vector>

#include "match/match.h"
#include "tensorferry/error.h"

namespace tensorferry {

// One line for each fold of tensors, with dtype and shape.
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

// For trees that hold the same weights under other names: one weight as each of them has it, and the counts.
[[nodiscard]] std::string contrast(const Tree& found, const Tree& expected, const Match& match);

// `match` is not ok(). Bring both trees to one layer layout first, as restoring and converting do.
[[nodiscard]] Diagnosis diagnose(const Tree& found, const Tree& expected, const Match& match);

}  // namespace tensorferry
