#include "core/process_group.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"

namespace tensorferry {
namespace {

// A message or a verdict starts with one of these, ordered by how bad it is. A failure's kind comes next, and
// then its problem, cause and fix with a zero byte after each.
enum Outcome : char { kDone = '0', kDamage, kFailure };

std::string failure_message(const Error& error) {
  std::string message{error.kind() == Error::Kind::kDamaged ? kDamage : kFailure,
                      static_cast<char>(error.kind())};
  for (const std::string& field : {error.problem(), error.cause(), error.fix()}) message += field + '\0';
  return message;
}

Error failure_in(const std::string& message) {
  const std::vector<std::string> fields = split(message.substr(2), '\0');
  return {static_cast<Error::Kind>(message.at(1)), fields.at(0), fields.at(1), fields.at(2)};
}

}  // namespace

ProcessGroup::Reply ProcessGroup::decide(const Work& work, const Judge& judge, int leader) {
  std::exception_ptr failure;
  std::string own_failure;
  const auto outcome_of = [&](const Work& part) {
    try {
      return static_cast<char>(kDone) + part();
    } catch (const std::exception& thrown) {
      failure = std::current_exception();
      return own_failure = failure_message(as_error(thrown));
    }
  };
  std::vector<std::string> messages = gather(outcome_of(work), leader);
  Verdict verdict;
  if (rank() == leader) {
    const auto worst =
        std::ranges::max_element(messages, {}, [](const std::string& each) { return each.front(); });
    if (worst->front() != kDone) {
      verdict.common =
          failure_message(about(fmt::format("process {}", worst - messages.begin()), failure_in(*worst)));
    } else {
      for (std::string& each : messages) each.erase(0, 1);
      verdict.common = outcome_of([&] { return std::move((verdict = judge(messages)).common); });
    }
  }
  Reply reply = scatter(rank() == leader ? &verdict : nullptr);
  if (failure && own_failure.starts_with(reply.common.substr(0, 2))) std::rethrow_exception(failure);
  if (reply.common.front() != kDone) throw failure_in(reply.common);
  reply.common.erase(0, 1);
  return reply;
}

void ProcessGroup::run_on_all(const std::function<void()>& work) {
  count([&] {
    work();
    return true;
  });
}

std::string ProcessGroup::broadcast(const Work& work) {
  return decide([] { return std::string(); }, [&](std::vector<std::string>&) { return Verdict{work()}; })
      .common;
}

int ProcessGroup::count(const std::function<bool()>& holds) {
  const auto add_up = [](std::vector<std::string>& answers) {
    return Verdict{std::to_string(std::ranges::count(answers, "1"))};
  };
  return std::stoi(decide([&] { return holds() ? "1" : ""; }, add_up).common);
}

std::vector<std::string> ProcessGroup::gather(std::string message, int /*leader*/) {
  std::vector<std::string> messages;
  messages.push_back(std::move(message));
  return messages;
}

ProcessGroup::Reply ProcessGroup::scatter(const Verdict* verdict) {
  const auto own = verdict->own.find(0);
  return {verdict->common, own == verdict->own.end() ? "" : own->second};
}

}  // namespace tensorferry
