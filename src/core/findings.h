// The notes, warnings and omitted leaves that a step of an operation reports to the user.
#pragma once
#include "core/lists.h"
#include "tensorferry/convert.h"

namespace tensorferry {

struct Findings {
  std::vector<LeftOut> left_out;
  std::vector<std::string> notes;
  std::vector<std::string> warnings;

  void add(const Findings& more) {
    append(left_out, more.left_out);
    append(notes, more.notes);
    append(warnings, more.warnings);
  }
};

}  // namespace tensorferry
