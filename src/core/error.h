// Builds errors in the project's manner: what is wrong, the likely cause, the fix.
#pragma once
#include <fmt/core.h>

#include <atomic>
#include <string>
#include <string_view>
#include <utility>

#include "tensorferry/error.h"

namespace tensorferry {

// Pass every name that came from a file through printable() first.
template <class... Args>
[[nodiscard]] Error invalid(fmt::format_string<Args...> format, Args&&... args) {
  return {Error::Kind::kInvalid, fmt::format(format, std::forward<Args>(args)...)};
}

template <class... Args>
[[nodiscard]] Error damaged(fmt::format_string<Args...> format, Args&&... args) {
  return {Error::Kind::kDamaged, fmt::format(format, std::forward<Args>(args)...)};
}

// `error` with "likely cause" and "fix" paragraphs. An empty one is left out.
[[nodiscard]] Error advise(const Error& error, std::string_view cause, std::string_view fix = {});

// `error` with "`subject`: " in front.
[[nodiscard]] Error about(std::string_view subject, const Error& error);

// What is wrong, without the cause and the fix.
[[nodiscard]] inline std::string first_line(const Error& error) {
  const std::string_view message = error.what();
  return std::string(message.substr(0, message.find('\n')));
}

// For a file that is only consulted. Returns an empty result if two reads of it cannot be parsed, and throws
// the store's own failures.
template <class Read>
std::invoke_result_t<Read> unless_damaged(const Read& read) {
  for (int turn = 0; turn < 2; ++turn) {
    try {
      return read();
    } catch (const Error& error) {
      if (error.kind() == Error::Kind::kIo || error.kind() == Error::Kind::kCancelled) throw;
    }
  }
  return {};
}

inline void throw_if_cancelled(const std::atomic<bool>* cancel) {
  if (cancel != nullptr && *cancel) throw Error(Error::Kind::kCancelled, "interrupted");
}

}  // namespace tensorferry
