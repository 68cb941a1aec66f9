// Builds errors in the project's manner: what is wrong, the likely cause, the fix.
#pragma once
#include <fmt/format.h>

#include <atomic>
#include <optional>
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

template <class... Args>
[[nodiscard]] Error mismatch(fmt::format_string<Args...> format, Args&&... args) {
  return {Error::Kind::kMismatch, fmt::format(format, std::forward<Args>(args)...)};
}

template <class... Args>
[[nodiscard]] Error io_error(fmt::format_string<Args...> format, Args&&... args) {
  return {Error::Kind::kIo, fmt::format(format, std::forward<Args>(args)...)};
}

// Returns `error` with `cause` and `fix` appended to its own. Either may be empty.
[[nodiscard]] Error advise(const Error& error, std::string_view cause, std::string_view fix = {});

// Returns `error` with "`subject`: " in front of its problem.
[[nodiscard]] Error about(std::string_view subject, const Error& error);

// Returns the result of `work`, and puts `subject` in front of any Error that it throws.
template <class Work>
auto naming(std::string_view subject, const Work& work) try {
  return work();
} catch (const Error& error) {
  throw about(subject, error);
}

// Returns `error` with its kind changed to `kind`.
[[nodiscard]] inline Error with_kind(Error::Kind kind, const Error& error) {
  return {kind, error.problem(), error.cause(), error.fix()};
}

// Returns `failure` if it is an Error, and otherwise one of the kind kInvalid with its message.
[[nodiscard]] Error as_error(const std::exception& failure);

// Returns the problem without the evidence below it.
[[nodiscard]] inline std::string first_line(const Error& error) {
  return error.problem().substr(0, error.problem().find('\n'));
}

// Returns whether `error` says something about the input. A failing store and a cancellation do not.
[[nodiscard]] inline bool is_about_input(const Error& error) {
  return error.kind() != Error::Kind::kIo && error.kind() != Error::Kind::kCancelled;
}

// Runs `work` for a job that can do without it. Returns the Error if the input rules the work out, and throws
// any other.
template <class Work>
std::optional<Error> refusal_of(const Work& work) try {
  work();
  return std::nullopt;
} catch (const Error& error) {
  if (!is_about_input(error)) throw;
  return error;
}

// Works like refusal_of(), for work with a result. Returns an empty result in place of the Error.
template <class Work>
std::invoke_result_t<Work> probe(const Work& work) {
  std::invoke_result_t<Work> result{};
  refusal_of([&] { result = work(); });
  return result;
}

// Reads a file that is only consulted. Returns an empty result if two reads of it cannot be parsed.
template <class Read>
std::invoke_result_t<Read> unless_damaged(const Read& read) {
  std::invoke_result_t<Read> result{};
  return refusal_of([&] { result = read(); }) ? probe(read) : result;
}

inline void throw_if_cancelled(const std::atomic<bool>* cancel) {
  if (cancel != nullptr && *cancel) throw Error(Error::Kind::kCancelled, "interrupted");
}

// Calls `read`, and calls it once more if it finds damage, since a network, a cache or a disk may give one
// bad answer. What the second call throws is passed on.
template <class Read>
auto with_second_read(const Read& read) {
  try {
    return read();
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::kDamaged) throw;
  }
  return read();
}

}  // namespace tensorferry
