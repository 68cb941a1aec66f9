// Writes a tree as an Orbax checkpoint that stock Orbax reads and verifies.
#pragma once
#include "format/orbax/step.h"
#include "format/writer.h"
#include "tensorferry/convert.h"

namespace tensorferry::orbax {

// Where the files go, below the staging root. With both empty, the root is the step and the item in one.
struct Placement {
  std::string step;
  std::string item;
  StepContent content;

  [[nodiscard]] std::string step_prefix() const { return step.empty() ? "" : step + "/"; }
  [[nodiscard]] std::string item_prefix() const { return step_prefix() + (item.empty() ? "" : item + "/"); }
};

// One process's part in a checkpoint that several write.
struct Share {
  int rank = 0;
  int size = 1;
  int leader = 0;  // writes the metadata, and commits
  // For each leaf, which chunks of its stored array are this process's to write. With none, all is, in new
  // tiles.
  std::vector<std::vector<bool>> owned;
};

class SharedWriter : public Writer {
 public:
  // Where this process's chunks went. The leader adds the others' before it finishes.
  [[nodiscard]] virtual std::string records() const = 0;
  virtual void add_records(const std::string& records) = 0;

 protected:
  using Writer::Writer;
};

// `tree` outlives the writer.
[[nodiscard]] std::unique_ptr<SharedWriter> make_writer(const Tree& tree, const Store::Traits& traits,
                                                        const OrbaxOptions& options,
                                                        const Placement& placement, const Share& share = {});

}  // namespace tensorferry::orbax
