// Compares a network with a reference, and decides whether they agree. docs/verify.md explains the limits.
//
// verify.cc loads the checkpoint as a LoadedNetwork, and makes a Reference (reference.h) from a Recording
// or from a second checkpoint. A Comparison runs the two block by block. possible_rounding() says which
// rounding may explain a difference, and plot.h draws the errors.
#pragma once
#include "forward/loaded_network.h"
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

// Estimates the rounding by which a correct checkpoint may differ from a correct reference.
// Returns the largest relative error of rounding to `dtype`, or 0 for float32.
[[nodiscard]] float rounding_error(DType dtype);

// Says which tokens matched exactly in a first run. Rounding affects every token, so one match rules it out.
enum class Exact : std::uint8_t {
  kNothing,
  kUnfolded,  // a first token, which does not depend on its query: only folded weights may be rounded
  kAll,       // a later token
};

// `other` is the checkpoint that gave the reference, or null for recorded logits of that `precision`.
[[nodiscard]] Noise possible_rounding(const LoadedNetwork& loaded, const LoadedNetwork* other,
                                      DType precision, Exact exact);

// Returns a phrase such as "36 weights rounded to bfloat16".
[[nodiscard]] std::string describe(const Noise& noise);

}  // namespace tensorferry
