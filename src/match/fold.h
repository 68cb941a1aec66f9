// Folds repeated layers and experts, so that a list of any model's tensors fits on a screen.
#pragma once
#include <span>
#include <string>
#include <vector>

namespace tensorferry {

struct Fold {
  std::string name;   // `model.layers.{3..60}.mlp.experts.{0..255}.up_proj.weight`; not yet escaped
  std::size_t first;  // the index of its first member
  std::size_t count;
};

// Names fold together if they differ only in numbers and their `kinds` ("bfloat16[4096, 14336]") are equal.
// A fold stands for every combination of its numbers, so a name that is absent shows as a gap. Folds come in
// the order of their first members.
[[nodiscard]] std::vector<Fold> fold_names(std::span<const std::string> names,
                                           std::span<const std::string> kinds);

}  // namespace tensorferry
