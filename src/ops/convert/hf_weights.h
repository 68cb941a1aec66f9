// The tensors that converting a tree in memory to Hugging Face would write, read into memory one at a time.
#pragma once
#include "ops/convert/live_tree.h"
#include "weights/export.h"

namespace tensorferry {

// All holders of the tree make the same calls, and each gets every tensor.
class HfWeights {
 public:
  // Makes all the checks of a conversion that do not need every value.
  HfWeights(std::unique_ptr<LiveTree> source, ConvertOptions options);

  // Its tree is in the order of the names, with layer 9 before layer 10.
  [[nodiscard]] const Converted& converted() const { return converted_; }

  // Fills `buffer` with a leaf of that tree. Throws Error if it holds NaN or Inf, unless that is allowed.
  void read(std::size_t index, MutableBytes buffer, const std::atomic<bool>* cancel);

 private:
  std::unique_ptr<LiveTree> source_;
  Resources resources_;
  bool allows_nan_;
  Converted converted_;
};

}  // namespace tensorferry
