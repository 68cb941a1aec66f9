// Writes the trees of a step as an Orbax checkpoint that stock Orbax reads and verifies.
#pragma once
#include "format/orbax/step.h"
#include "format/writer.h"
#include "tensorferry/convert.h"

namespace tensorferry::orbax {

// One process's share of a checkpoint that several processes write.
struct ChunkOwnership {
  int rank = 0;
  int size = 1;
  int leader = 0;  // the rank that writes the metadata and commits
  // For each leaf of the tree and then of the step's other trees, says which chunks of its stored array this
  // process writes. If it is empty, this process writes everything, in new tiles.
  std::vector<std::vector<bool>> owned;
};

class SharedWriter : public Writer {
 public:
  // Returns where this process's chunks went, and their checksums. The leader adds the others' records before
  // it finishes.
  [[nodiscard]] virtual std::string records() const = 0;
  virtual void add_records(const std::string& records) = 0;

 protected:
  using Writer::Writer;
};

// Returns the compression that `options` come to in a store with these traits. It is never kAuto.
[[nodiscard]] Compression compression_in(const Store::Traits& traits, const OrbaxOptions& options);

// Returns whether `options` ask for something that only Orbax output can have.
[[nodiscard]] bool needs_orbax(const OrbaxOptions& options);

// `tree` must outlive the writer.
[[nodiscard]] std::unique_ptr<SharedWriter> make_writer(const Tree& tree, const Store::Traits& traits,
                                                        const OrbaxOptions& options, Placement placement,
                                                        const ChunkOwnership& ownership = {});

}  // namespace tensorferry::orbax
