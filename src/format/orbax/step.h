// The files of an Orbax step that are outside its trees: its metadata, and the data iterator's state.
#pragma once
#include <set>

#include "format/sidecar.h"
#include "store/staging.h"

namespace tensorferry::orbax {

// Returns `metadata` with MaxText's `scan_layers` set, if there is a layout and it has no such field.
[[nodiscard]] std::string with_layout(const std::string& metadata, std::optional<Layout> layout);
[[nodiscard]] std::optional<bool> states_scanned(const std::string& metadata);

// The iterator files of a step that is being written. A local piece may have only some.
struct IteratorFiles {
  std::size_t count = 0;
  std::map<std::size_t, std::string> states;  // by the process's index
  std::set<std::size_t> written;              // those that their own processes write
};

// Says where the files go, below the staging root. If `step` and `item` are empty, the root is both the step
// and the item.
struct Placement {
  std::string step;
  std::string item;
  StepContent content;
  IteratorFiles iterators;
  std::vector<ItemTree> other_trees;      // further items of the step
  std::vector<std::string> copied_items;  // items whose files the caller writes and records in the sidecar

  // Is set where Orbax makes the step and commits it, so that only the item is written. It returns Orbax's
  // own description of the tree, by file name, which takes the place of all that encode_tree() makes but the
  // strings.
  std::function<std::map<std::string, std::string>()> orbax_tree_files;

  [[nodiscard]] std::string step_prefix() const { return step.empty() ? "" : step + "/"; }
  [[nodiscard]] std::string iterator_file(std::size_t process) const;
  [[nodiscard]] std::string item_prefix() const { return step_prefix() + (item.empty() ? "" : item + "/"); }
};

// Writes the step's metadata and the iterator's files, and records them in `sidecar`. Returns the names of
// the step's items, which still need their commit markers.
[[nodiscard]] std::vector<std::string> write_step(const Placement& placement, Staging& staging,
                                                  Sidecar& sidecar);

// Fills in the fields of `checkpoint` that describe its step. Its `location` and `step_folder` must be set,
// and `sidecar` is its item's. Throws Error if a file of the step differs from the sidecar's record.
void read_step(const Sidecar& sidecar, Checkpoint& checkpoint);

// Returns the states that `checkpoint` has, by the process's index. Throws Error if one is damaged.
[[nodiscard]] std::map<std::size_t, std::string> read_iterators(const Checkpoint& checkpoint);

// Throws Error if the item's `sidecar` was written with another step's metadata than that in `step`.
void require_same_step(const Sidecar& sidecar, const Location& step);

}  // namespace tensorferry::orbax
