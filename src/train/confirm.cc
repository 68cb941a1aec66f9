#include "train/confirm.h"

#include "core/error.h"
#include "format/orbax/steps.h"

namespace tensorferry {
namespace {

std::set<std::int64_t> numbers_of(const Tier& tier) {
  std::set<std::int64_t> numbers;
  for (const auto& [step, place] : tier.steps()) numbers.insert(step);
  return numbers;
}

std::vector<std::string> names_after(const std::set<std::int64_t>& steps, const Location& folder) {
  std::vector<std::string> names;
  if (!folder.is_folder()) return names;
  for (const Entry& entry : folder.list()) {
    const std::optional<std::int64_t> number = orbax::step_number(entry.name);
    if (number && (steps.empty() || *number > *steps.rbegin())) names.push_back(entry.name);
  }
  return names;
}

}  // namespace

std::optional<Error> confirmed_damage(const std::function<void()>& read) try {
  with_second_read(read);
  return std::nullopt;
} catch (const Error& error) {
  if (error.kind() != Error::Kind::kDamaged) throw;
  return error;
}

std::set<std::int64_t> confirmed_steps(const Tier& tier) {
  std::set<std::int64_t> steps = numbers_of(tier);
  std::vector<std::string> earlier;
  for (int round = 0; round < kMostRetirements; ++round) {
    std::vector<std::string> newer = names_after(steps, tier.folder());
    if (newer.empty()) return steps;
    steps = numbers_of(tier);
    if (!steps.empty() || newer == earlier) return steps;
    earlier = std::move(newer);
  }
  throw io_error("{} changes faster than its steps can be listed", tier.folder().shown());
}

std::string version_of_files(const Location& folder) {
  std::string version;
  for (const Entry& file : folder.list_files())
    version += fmt::format("{} {} {}\n", file.name, file.size, file.version);
  return version;
}

Error step_removed(std::int64_t step, const Location& run) {
  return advise(io_error("step {} was removed from {} while it was being read", step, run.shown()),
                "the job that saves there keeps only its newest steps.",
                "read a newer step, or raise that job's max_to_keep");
}

}  // namespace tensorferry
