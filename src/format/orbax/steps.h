// Decides which folders of a run are its steps, and which folders of a step are its items. The manager and
// every command go by these answers.
#pragma once

#include <map>
#include <set>

#include "store/store.h"

namespace tensorferry::orbax {

// Returns the number in a name such as 10, step_10 or checkpoint_10.
[[nodiscard]] std::optional<std::int64_t> step_number(std::string_view name);

// Returns whether `folder` holds one tree.
[[nodiscard]] bool is_item(const Location& folder);

// These return whether trainers give this name to the item with the weights, or to one beside it.
[[nodiscard]] bool is_main_item_name(std::string_view name);
[[nodiscard]] bool is_side_item_name(std::string_view name);

// Returns whether Orbax's handlers of JSON and of iterators write a file of this name into their items.
[[nodiscard]] bool is_handler_file(std::string_view name);

// A folder of a step that Orbax would restore under its name.
struct Item {
  std::string name;
  bool is_tree = false;  // otherwise it is an iterator's state, JSON, or the files of some other handler
};

// Returns the items of `step`, sorted by name. A step that is itself a tree has none.
[[nodiscard]] std::vector<Item> list_items(const Location& step);

// Returns the items that were saved with the step, if its metadata lists them. Others were put there later.
[[nodiscard]] std::optional<std::set<std::string>> declared_items(const Location& step);

// The key in a provenance under which a manager records the name of the step's folder.
inline constexpr const char* kStepName = "step_name";

// Says who saved a folder under the name that it has now.
enum class StepOrigin : std::uint8_t {
  kUnknown,     // perhaps another tool's manager, or tensorferry 0.1, which recorded no name
  kOurManager,  // as the sidecar records
  kNoManager,   // its trees were saved one by one, converted, or copied from another name
};

[[nodiscard]] StepOrigin origin_of(const Location& step);

// Retention leaves this file in a step's folder beside a tree that somebody has put there, which would
// otherwise pass for the step.
inline constexpr const char* kRetiredMarker = "tensorferry-retired.txt";

enum class StepState : std::uint8_t {
  kNoStep,       // the folder is absent, or shows no trace of a checkpoint
  kInterrupted,  // it is being written or removed, or was when a job died
  kUnmarked,     // nothing shows that it was finished, as after a copy from a disk to a bucket
  kFinished,     // it was committed, and may have been damaged since
};

[[nodiscard]] StepState state_of(const Location& step);

struct Steps {
  std::string prefix;  // the part of the steps' names before their numbers
  std::map<std::int64_t, Location> finished;
  std::map<std::int64_t, Location> unmarked;
  std::map<std::int64_t, Location> interrupted;  // the final location that each was to have
  std::vector<std::string> unfinished;           // names of the two kinds above, and of temporary folders
  std::vector<std::string>
      rivals;  // finished steps that have another prefix, or the number of one of `finished`
  std::vector<std::string> others;  // checkpoints whose names end in digits, but which are not steps
};

// Lists the steps that have `prefix`. The default is the prefix that the run's steps have, which is empty if
// there is a step with a plain number. Under a name that is not usual, a checkpoint is a step only if a
// manager may have saved it, and its name does not say that it is a copy. The folders of the steps `left_out`
// are not looked at, which saves a request each.
[[nodiscard]] Steps list_steps(const Location& run, const std::optional<std::string>& prefix = std::nullopt,
                               const std::set<std::int64_t>& left_out = {});

// Returns whether only steps have names that begin with `prefix`.
[[nodiscard]] bool is_usual_prefix(std::string_view prefix);

// Returns whether a checkpoint under this name in a run's folder could be taken for a step.
[[nodiscard]] bool may_name_a_step(std::string_view name);

}  // namespace tensorferry::orbax
