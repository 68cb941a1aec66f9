// Turns the losses that the executor counted into the entries of a report.
#pragma once
#include <functional>

#include "core/tensor.h"
#include "kernel/arithmetic.h"
#include "tensorferry/convert.h"

namespace tensorferry {

// Returns the tensors that lost values. `losses` has one entry for each of `tensors`.
[[nodiscard]] inline std::vector<Rounded> rounded_of(const std::vector<Tensor>& tensors,
                                                     const std::vector<Loss>& losses,
                                                     const std::function<std::string(std::size_t)>& name) {
  std::vector<Rounded> rounded;
  for (std::size_t i = 0; i < losses.size(); ++i) {
    if (losses[i].values > 0)
      rounded.push_back({name(i), losses[i].values, losses[i].overflowed, volume(tensors[i].shape())});
  }
  return rounded;
}

}  // namespace tensorferry
