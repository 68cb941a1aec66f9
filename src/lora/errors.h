// The errors of an adapter that does not fit itself or its model. `check` takes them for a no, not a failure.
#pragma once
#include "core/error.h"

namespace tensorferry::lora {

template <class... Args>
[[nodiscard]] Error misfit(fmt::format_string<Args...> format, Args&&... args) {
  return {Error::Kind::kMismatch, fmt::format(format, std::forward<Args>(args)...)};
}

template <class... Args>
[[nodiscard]] Error of_another_model(fmt::format_string<Args...> format, Args&&... args) {
  return advise(misfit(format, std::forward<Args>(args)...), "the adapter was trained on another model.");
}

}  // namespace tensorferry::lora
