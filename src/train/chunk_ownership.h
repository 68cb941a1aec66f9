// Decides which process writes each chunk of a save. Replicas share the writing evenly.
#pragma once
#include <optional>
#include <set>

#include "core/process_group.h"
#include "format/orbax/writer.h"
#include "train/host_copies.h"

namespace tensorferry {

// The owners of a tree that is saved from the caller's arrays. Those of a global array follow from its
// sharding, so each process finds its own chunks alone. The leader only checks that they add up, and chooses
// the writer of each array that belongs to single processes. A caller makes one round of it: offer() in every
// process, settle() in the leader, and accept() in every process.
class ShardOwners {
 public:
  // With `is_piece`, each process writes all that it holds, into a checkpoint of its own. `tree` must outlive
  // this object. `process_index` is JAX's.
  ShardOwners(Tree& tree, const ProcessGroup& group, int process_index, bool is_piece);

  [[nodiscard]] std::string offer(const Resources& resources);
  // Throws Error if the trees differ, a chunk has no owner, or a JAX array differs between its processes.
  [[nodiscard]] std::string settle(const std::vector<std::string>& offers) const;
  // In a piece, it gives a small array that differs from the first process's the value of that one.
  [[nodiscard]] orbax::ChunkOwnership accept(const std::string& verdict);

 private:
  // Returns the sum of the hashes of the global chunks that this process owns.
  std::uint64_t claim_global_chunks();

  Tree& tree_;
  int rank_;
  int size_;
  int process_index_;
  bool is_piece_;
  OwnedChunks owned_;
  std::map<std::size_t, std::uint64_t> digests_;  // of the leaves that belong to this process, by their index
};

// The numbers of chunks, counted through all the stored arrays of a tree.
using ChunkSet = std::set<std::int64_t>;

// Returns the owners of a tree whose pieces the processes have read back from their local folders. One that
// has no piece passes an empty tree. If any process passes `wanted`, only what they ask for is written.
// Throws Error in all processes if their trees or `version`s differ, or if a chunk is held by none.
[[nodiscard]] orbax::ChunkOwnership owners_of_pieces(const Tree& tree, const std::string& version,
                                                     const std::optional<ChunkSet>& wanted,
                                                     ProcessGroup& group);

}  // namespace tensorferry
