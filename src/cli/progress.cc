#include "cli/progress.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "cli/screen.h"
#include "core/text.h"

namespace tensorferry::cli {
namespace {

using namespace std::chrono_literals;

std::string format_duration(double seconds) {
  const auto whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{} s", whole);
  return whole < 3600 ? fmt::format("{} min {} s", whole / 60, whole % 60)
                      : fmt::format("{} h {} min", whole / 3600, whole / 60 % 60);
}

}  // namespace

ProgressBar::ProgressBar() : on_terminal_(terminal_columns(stderr).has_value()) {}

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
  if (const std::optional<std::size_t> columns = terminal_columns(stderr)) {
    const int width = std::min(static_cast<int>(*columns) - 62, 40);
    if (width >= 10)
      line =
          fmt::format("[{:<{}}] {}", std::string(static_cast<std::size_t>(share * width), '#'), width, line);
    line = kWipeLine + line.substr(0, *columns - 1);
    drawn_ = true;
  } else {
    line += '\n';
  }
  std::fputs(line.c_str(), stderr);
}

TokenEcho::~TokenEcho() {
  if (ids_.empty()) return;
  std::putchar('\n');
  std::fflush(stdout);
}

void TokenEcho::add(std::int64_t id) {
  ids_.push_back(id);
  if (tokenizer_ == nullptr) return show(stdout, fmt::format("{}{}", ids_.size() > 1 ? "," : "", id));
  const std::string text = tokenizer_->decode(ids_);
  // A character may take several tokens, and until its last it decodes to the replacement character.
  if (text.ends_with("\uFFFD") || text.size() < shown_) return;
  show(stdout, text.substr(std::exchange(shown_, text.size())));
}

}  // namespace tensorferry::cli
