// Formats names and numbers as people read them.
#pragma once
#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tensorferry {

// Returns `text` with control characters, direction overrides and bytes that are not UTF-8 escaped.
[[nodiscard]] std::string printable(std::string_view text);

// Returns `word` as one argument of a shell command, quoted only if it has to be.
[[nodiscard]] std::string shell_word(std::string_view word);

// Returns text such as "1.11 GiB".
[[nodiscard]] std::string format_bytes(std::int64_t bytes);

// Returns text such as "1 tensor" or "90,427 tensors".
[[nodiscard]] std::string counted(std::int64_t count, std::string_view noun);

// Returns text such as "a, b, c and 4 more", with each name escaped.
[[nodiscard]] std::string listed(std::span<const std::string> names, std::size_t most = 8);

// Returns the value of `text`, or nullopt unless it is all decimal digits and fits.
[[nodiscard]] std::optional<std::int64_t> parse_index(std::string_view text);

// Orders runs of digits by their value, so that layers.9 comes before layers.10.
[[nodiscard]] bool natural_less(std::string_view a, std::string_view b);

[[nodiscard]] inline bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

// In `pattern`, * stands for any text.
[[nodiscard]] bool fits(std::string_view name, std::string_view pattern);

// Keeps empty parts, so that joining them gives `text` back.
[[nodiscard]] std::vector<std::string> split(std::string_view text, char separator);

// Returns "did you mean a, b?" or, if none of `known` is near `name`, "there are a, b, c".
[[nodiscard]] std::string suggest(std::string_view name, std::span<const std::string> known);

}  // namespace tensorferry
