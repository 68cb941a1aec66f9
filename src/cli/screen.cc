#include "cli/screen.h"

#include <fmt/format.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "core/error.h"
#include "core/text.h"

namespace tensorferry::cli {
namespace {

constexpr std::size_t kUsualColumns = 80;
constexpr std::size_t kLeastColumns = 40;

std::size_t width_of(std::string_view utf8) {
  return std::ranges::count_if(utf8, [](char c) { return (c & 0xC0) != 0x80; });
}

}  // namespace

std::optional<std::size_t> terminal_columns(std::FILE* stream) {
  winsize size{};
  if (::ioctl(::fileno(stream), TIOCGWINSZ, &size) != 0) return std::nullopt;
  return size.ws_col > 0 ? size.ws_col : kUsualColumns;
}

std::size_t page_columns() {
  return std::clamp(terminal_columns(stdout).value_or(kUsualColumns), kLeastColumns, kUsualColumns);
}

std::string wrapped(const std::vector<std::string>& words, std::string start, std::size_t indent,
                    std::size_t columns, std::string_view ending) {
  std::string text;
  std::string line = std::move(start);
  for (const std::string& word : words) {
    if (&word == words.data()) {
      line += word;
    } else if (width_of(line) + 1 + width_of(word) + ending.size() <= columns) {
      line += " " + word;
    } else {
      text += fmt::format("{}{}\n", line, ending);
      line = std::string(indent, ' ') + word;
    }
  }
  return text + line + "\n";
}

void show(std::FILE* stream, std::string_view text) {
  // The library escapes what it quotes. This catches anything that it missed.
  const auto is_control = [](unsigned char c) { return c != '\n' && c != '\t' && (c < ' ' || c == 0x7F); };
  for (auto rest = text.begin(); rest != text.end();) {
    const auto control = std::find_if(rest, text.end(), is_control);
    std::fwrite(rest, 1, control - rest, stream);
    if (control == text.end()) break;
    std::fputs(printable({control, 1}).c_str(), stream);
    rest = control + 1;
  }
  if ((std::fflush(stream) == 0 && std::ferror(stream) == 0) || stream != stdout) return;
  const int cause = errno;
  if (cause == EPIPE && std::signal(SIGPIPE, SIG_DFL) != SIG_ERR) std::raise(SIGPIPE);
  throw io_error("cannot write the result to stdout: {}", std::strerror(cause));
}

void show_labelled(std::FILE* stream, std::string_view text) {
  constexpr auto kColours = std::to_array<std::pair<std::string_view, const char*>>({{"error:", "1;31"},
                                                                                     {"damaged:", "1;31"},
                                                                                     {"warning:", "1;33"},
                                                                                     {"rounded:", "33"},
                                                                                     {"likely cause:", "1"},
                                                                                     {"fix:", "1;36"},
                                                                                     {"converted", "1;32"},
                                                                                     {"would convert", "1"},
                                                                                     {"note:", "2"}});
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::string_view(value == nullptr ? "" : value);
  };
  if (!terminal_columns(stream) || !variable("NO_COLOR").empty() || variable("TERM") == "dumb")
    return show(stream, text);
  while (!text.empty()) {
    std::string_view line = text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
    text.remove_prefix(line.size());
    for (const auto& [label, colour] : kColours) {
      if (!line.starts_with(label)) continue;
      std::fputs(fmt::format("\x1b[{}m{}\x1b[0m", colour, label).c_str(), stream);
      line.remove_prefix(label.size());
    }
    show(stream, line);
  }
}

}  // namespace tensorferry::cli
