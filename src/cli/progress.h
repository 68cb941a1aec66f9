// Shows progress on stderr: a bar on a terminal, and a line now and then in a log.
#pragma once
#include <chrono>
#include <cstdint>

namespace tensorferry::cli {

class ProgressBar {
 public:
  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  // Wipes the bar.
  ~ProgressBar();

  void update(std::int64_t done, std::int64_t total);

 private:
  using Clock = std::chrono::steady_clock;

  bool on_terminal_;
  bool drawn_ = false;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_ = start_;
};

}  // namespace tensorferry::cli
