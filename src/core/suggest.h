// Near matches for a mistyped name.
#pragma once
#include <span>
#include <string>
#include <string_view>

namespace tensorferry {

// Returns "did you mean a, b?" or, if none of `known` is near `name`, "there are a, b, c".
[[nodiscard]] std::string suggest(std::string_view name, std::span<const std::string> known);

}  // namespace tensorferry
