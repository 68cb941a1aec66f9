#include "core/process_group.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"

namespace tensorferry {
namespace {

// A message starts with one of these, ordered by how bad it is. A failure's kind comes next, and then its
// problem, cause and fix with a zero byte after each.
enum Outcome : char { kDone = '0', kDamage, kFailure };

}  // namespace

std::vector<std::string> ProcessGroup::all_gather(const std::function<std::string()>& work) {
  std::string message;
  std::exception_ptr failure;
  try {
    message = static_cast<char>(kDone) + work();
  } catch (const std::exception& thrown) {
    failure = std::current_exception();
    const Error error = as_error(thrown);
    message = {error.kind() == Error::Kind::kDamaged ? kDamage : kFailure, static_cast<char>(error.kind())};
    for (const std::string& field : {error.problem(), error.cause(), error.fix()}) message += field + '\0';
  }
  std::vector<std::string> messages = exchange_messages(message);
  const auto worst =
      std::ranges::max_element(messages, {}, [](const std::string& each) { return each.front(); });
  if (failure && message.starts_with(worst->substr(0, 2))) std::rethrow_exception(failure);
  if (worst->front() != kDone) {
    const std::vector<std::string> fields = split(worst->substr(2), '\0');
    throw about(fmt::format("process {}", worst - messages.begin()),
                {static_cast<Error::Kind>(worst->at(1)), fields.at(0), fields.at(1), fields.at(2)});
  }
  for (std::string& each : messages) each.erase(0, 1);
  return messages;
}

void ProcessGroup::run_on_all(const std::function<void()>& work) {
  all_gather([&] {
    work();
    return std::string();
  });
}

}  // namespace tensorferry
