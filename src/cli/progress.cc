#include "cli/progress.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "core/text.h"

namespace tensorferry::cli {
namespace {

using namespace std::chrono_literals;

constexpr const char* kWipeLine = "\r\x1b[K";

std::string format_duration(double seconds) {
  const auto whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{} s", whole);
  return whole < 3600 ? fmt::format("{} min {} s", whole / 60, whole % 60)
                      : fmt::format("{} h {} min", whole / 3600, whole / 60 % 60);
}

int terminal_columns() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

ProgressBar::ProgressBar() : on_terminal_(::isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() {
  if (drawn_) std::fputs(kWipeLine, stderr);
}

void ProgressBar::update(std::int64_t done, std::int64_t total) {
  const Clock::time_point now = Clock::now();
  if (done == 0 || now - shown_ < (on_terminal_ ? 100ms : 30s)) return;
  shown_ = now;
  const double share = static_cast<double>(done) / static_cast<double>(total);
  const double seconds = std::chrono::duration<double>(now - start_).count();
  std::string line =
      fmt::format("{:3.0f}%  {} of {}  {}/s  {} left", 100 * share, format_bytes(done), format_bytes(total),
                  format_bytes(static_cast<std::int64_t>(static_cast<double>(done) / seconds)),
                  format_duration(seconds / share - seconds));
  if (on_terminal_) {
    const int columns = terminal_columns();
    const int width = std::min(columns - 62, 40);
    if (width >= 10)
      line =
          fmt::format("[{:<{}}] {}", std::string(static_cast<std::size_t>(share * width), '#'), width, line);
    line = kWipeLine + line.substr(0, columns - 1);
    drawn_ = true;
  } else {
    line += '\n';
  }
  std::fputs(line.c_str(), stderr);
}

}  // namespace tensorferry::cli
