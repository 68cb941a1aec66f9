// Compares a network with a reference, and decides whether they agree. docs/verify.md explains the limits.
//
// verify.cc loads the checkpoint as a LoadedNetwork, and makes a Reference (reference.h) from a Recording
// (recording.h) or from a second checkpoint. A Comparison runs the two block by block. rounding.h says which
// rounding may explain a difference, and plot.h draws the errors.
#pragma once
#include "ops/verify/reference.h"
#include "tensorferry/verify.h"

namespace tensorferry {

struct Comparison {
  const LoadedNetwork& loaded;
  const LoadedNetwork* other;  // the checkpoint behind the reference, if there is one
  Reference& reference;
  ThreadPool& pool;
};

// Fills in the report's verdict, figures, limits and blocks. Returns the tensors of the first bad block.
std::vector<std::string> compare_with_reference(const Comparison& comparison, const VerifyOptions& options,
                                                VerifyReport& report);

}  // namespace tensorferry
