#include "core/error.h"

namespace tensorferry {

Error::Error(Kind kind, std::string problem, std::string cause, std::string fix)
    : std::runtime_error(problem + (cause.empty() ? "" : "\n\nlikely cause: " + cause) +
                         (fix.empty() ? "" : "\n\nfix: " + fix)),
      kind_(kind),
      problem_(std::move(problem)),
      cause_(std::move(cause)),
      fix_(std::move(fix)) {}

Error advise(const Error& error, std::string_view cause, std::string_view fix) {
  const auto joined = [](const std::string& first, const char* between, std::string_view second) {
    return fmt::format("{}{}{}", first, first.empty() || second.empty() ? "" : between, second);
  };
  return {error.kind(), error.problem(), joined(error.cause(), " ", cause), joined(error.fix(), "; ", fix)};
}

Error about(std::string_view subject, const Error& error) {
  return {error.kind(), fmt::format("{}: {}", subject, error.problem()), error.cause(), error.fix()};
}

Error as_error(const std::exception& failure) {
  const auto* error = dynamic_cast<const Error*>(&failure);
  return error != nullptr ? *error : invalid("{}", failure.what());
}

}  // namespace tensorferry
