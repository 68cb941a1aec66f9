// Writes a tree as an Orbax checkpoint that stock Orbax reads and verifies.
#pragma once
#include "format/writer.h"
#include "tensorferry/convert.h"

namespace tensorferry::orbax {

// Where the files go, below the staging root. With both empty, the root is the step and the item in one.
struct Placement {
  std::string step;
  std::string item;
  std::optional<bool> scan_layers;

  [[nodiscard]] std::string step_prefix() const { return step.empty() ? "" : step + "/"; }
  [[nodiscard]] std::string item_prefix() const { return step_prefix() + (item.empty() ? "" : item + "/"); }
};

// `tree` outlives the writer.
[[nodiscard]] std::unique_ptr<Writer> make_writer(const Tree& tree, const Store::Traits& traits,
                                                  const OrbaxOptions& options, const Placement& placement);

}  // namespace tensorferry::orbax
