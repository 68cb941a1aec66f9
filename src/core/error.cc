#include "core/error.h"

namespace tensorferry {

Error advise(const Error& error, std::string_view cause, std::string_view fix) {
  std::string message = error.what();
  if (!cause.empty()) message += fmt::format("\n\nlikely cause: {}", cause);
  if (!fix.empty()) message += fmt::format("\n\nfix: {}", fix);
  return {error.kind(), message};
}

Error about(std::string_view subject, const Error& error) {
  return {error.kind(), fmt::format("{}: {}", subject, error.what())};
}

}  // namespace tensorferry
