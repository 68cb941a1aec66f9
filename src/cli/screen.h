// Writes text to the standard streams, and fits it to a terminal.
#pragma once
#include <cstdio>
#include <optional>
#include <string>
#include <vector>

namespace tensorferry::cli {

inline constexpr const char* kWipeLine = "\r\x1b[K";

// Nothing if `stream` is no terminal.
[[nodiscard]] std::optional<std::size_t> terminal_columns(std::FILE* stream);

// The width of help and of lists of words: 80, or that of a narrower terminal.
[[nodiscard]] std::size_t page_columns();

// `start`, and then `words` in lines of at most `columns`. Later lines are indented by `indent`, and all but
// the last end in `ending`.
[[nodiscard]] std::string wrapped(const std::vector<std::string>& words, std::string start,
                                  std::size_t indent, std::size_t columns, std::string_view ending = {});

// Escapes control characters, writes and flushes. If nobody reads stdout any more, the process dies of
// SIGPIPE. Throws Error if stdout cannot be written for another reason.
void show(std::FILE* stream, std::string_view text);

}  // namespace tensorferry::cli
