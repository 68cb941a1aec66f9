// Writes text to the standard streams, and fits it to a terminal.
#pragma once
#include <cstdio>
#include <optional>
#include <string>
#include <vector>

namespace tensorferry::cli {

inline constexpr const char* kWipeLine = "\r\x1b[K";

// Returns nullopt if `stream` is not a terminal.
[[nodiscard]] std::optional<std::size_t> terminal_columns(std::FILE* stream);

// Returns the width for help and word lists: 80, or the terminal's if that is narrower.
[[nodiscard]] std::size_t page_columns();

// Returns `start` followed by `words`, in lines of at most `columns`. Later lines are indented by `indent`,
// and all but the last end in `ending`.
[[nodiscard]] std::string wrapped(const std::vector<std::string>& words, std::string start,
                                  std::size_t indent, std::size_t columns, std::string_view ending = {});

// Escapes control characters, writes and flushes. If nobody reads stdout any more, the process dies of
// SIGPIPE. Throws Error if stdout cannot be written for another reason.
void show(std::FILE* stream, std::string_view text);

// Works like show(). On a terminal it also colours the labels with which lines begin, such as `error:`,
// unless NO_COLOR is set.
void show_labelled(std::FILE* stream, std::string_view text);

}  // namespace tensorferry::cli
