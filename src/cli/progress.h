// Shows the progress of a running command.
#pragma once
#include <chrono>
#include <cstdint>

#include "cli/arguments.h"

namespace tensorferry::cli {

// Writes to stderr: a bar on a terminal, or an occasional line in a log.
class ProgressBar {
 public:
  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  // Erases the bar.
  ~ProgressBar();

  void update(std::int64_t done, std::int64_t total);

 private:
  using Clock = std::chrono::steady_clock;

  bool on_terminal_;
  bool drawn_ = false;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_ = start_;
};

// Shows each new token on stdout: its text, or without a tokenizer its id.
class TokenEcho {
 public:
  explicit TokenEcho(const Tokenizer* tokenizer) : tokenizer_(tokenizer) {}
  TokenEcho(const TokenEcho&) = delete;
  // Ends the line, so that an error starts on its own.
  ~TokenEcho();

  void add(std::int64_t id);

 private:
  const Tokenizer* tokenizer_;
  std::vector<std::int64_t> ids_;
  std::size_t shown_ = 0;
};

}  // namespace tensorferry::cli
