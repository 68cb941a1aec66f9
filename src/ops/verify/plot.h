// Draws the errors that verify found.
#pragma once
#include "tensorferry/verify.h"

namespace tensorferry {

// One bar of a chart on a logarithmic scale.
struct Bar {
  std::string label;
  double error;
  double limit;   // infinite if there is none
  double height;  // from 0 to 1; a NaN has the full height

  [[nodiscard]] bool is_bad() const { return !(error <= limit); }
};

// Returns a bar for the embedding and each block, or for each token if the reference has no hidden states.
[[nodiscard]] std::vector<Bar> bars_of(const VerifyReport& report);

// Returns an SVG document.
[[nodiscard]] std::string plot_errors(const VerifyReport& report);

}  // namespace tensorferry
