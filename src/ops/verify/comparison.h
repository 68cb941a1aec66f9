// Holds a network against a reference, and judges the differences. docs/verify.md explains the limits.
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
