// Writes the trees of a step as an Orbax checkpoint that stock Orbax reads and verifies.
#pragma once
#include "format/orbax/step.h"
#include "format/writer.h"
#include "tensorferry/convert.h"

namespace tensorferry::orbax {

// One process's part in a checkpoint that several write.
struct ChunkOwnership {
  int rank = 0;
  int size = 1;
  int leader = 0;  // writes the metadata, and commits
  // For each leaf of the tree and then of the step's other trees, which chunks of its stored array are this
  // process's to write. With none, all is, in new tiles.
  std::vector<std::vector<bool>> owned;
};

class SharedWriter : public Writer {
 public:
  // Where this process's chunks went, and their checksums. The leader adds the others' before it finishes.
  [[nodiscard]] virtual std::string records() const = 0;
  virtual void add_records(const std::string& records) = 0;

 protected:
  using Writer::Writer;
};

// `tree` outlives the writer.
[[nodiscard]] std::unique_ptr<SharedWriter> make_writer(const Tree& tree, const Store::Traits& traits,
                                                        const OrbaxOptions& options, Placement placement,
                                                        const ChunkOwnership& ownership = {});

}  // namespace tensorferry::orbax
