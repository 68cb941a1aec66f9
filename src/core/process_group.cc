#include "core/process_group.h"

#include <algorithm>

#include "core/error.h"

namespace tensorferry {
namespace {

// A message starts with one of these, ordered by how bad it is. A failure's kind of error comes next.
enum Outcome : char { kDone = '0', kDamage, kFailure };

}  // namespace

Error::Kind kind_of_failure(const std::exception& failure) {
  const auto* error = dynamic_cast<const Error*>(&failure);
  return error != nullptr ? error->kind() : Error::Kind::kInvalid;
}

std::vector<std::string> ProcessGroup::all_gather(const std::function<std::string()>& work) {
  std::string message;
  std::exception_ptr failure;
  try {
    message = static_cast<char>(kDone) + work();
  } catch (const std::exception& error) {
    failure = std::current_exception();
    const Error::Kind kind = kind_of_failure(error);
    message = std::string{kind == Error::Kind::kDamaged ? kDamage : kFailure, static_cast<char>(kind)} +
              error.what();
  }
  std::vector<std::string> messages = exchange_messages(message);
  const auto worst =
      std::ranges::max_element(messages, {}, [](const std::string& each) { return each.front(); });
  if (failure && message.starts_with(worst->substr(0, 2))) std::rethrow_exception(failure);
  if (worst->front() != kDone) {
    throw Error(static_cast<Error::Kind>(worst->at(1)),
                fmt::format("process {}: {}", worst - messages.begin(), worst->substr(2)));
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
