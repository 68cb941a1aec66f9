// Says how flags, reports and messages spell the public enumerations.
#pragma once
#include <array>

#include "tensorferry/convert.h"
#include "tensorferry/error.h"

namespace tensorferry {

// Each array is in the order of its enumeration.
inline constexpr std::array kLayoutNames{"scanned", "unscanned"};
inline constexpr std::array kTargetNames{"maxtext", "hf", "orbax", "safetensors", "peft"};
inline constexpr std::array kCompressionNames{"none", "zstd", "planes"};
inline constexpr std::array kErrorKindNames{"invalid", "mismatch", "damaged", "io", "cancelled"};

[[nodiscard]] constexpr const char* name_of(Error::Kind kind) {
  return kErrorKindNames.at(static_cast<std::size_t>(kind));
}
[[nodiscard]] constexpr const char* name_of(Layout layout) {
  return kLayoutNames.at(static_cast<std::size_t>(layout));
}
// Target::kLibrary goes by the name of its library.
[[nodiscard]] inline std::string name_of(Target target, const std::string& library) {
  return target == Target::kLibrary ? library : kTargetNames.at(static_cast<std::size_t>(target));
}

}  // namespace tensorferry
