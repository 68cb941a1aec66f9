// Presents an array in the caller's memory, or on its accelerators, as a stored array of Orbax tiles.
#pragma once
#include <functional>
#include <map>
#include <set>
#include <unordered_map>

#include "core/process_group.h"
#include "core/source.h"
#include "core/tree.h"
#include "format/orbax/writer.h"

namespace tensorferry {

class ShardedArraySource final : public Source {
 public:
  // Packs a box of one shard, in the shard's own coordinates, into a buffer. Called from any thread.
  using Fetch = std::function<void(const Box& box, std::byte* out)>;

  // `shards` cuts the array into equal parts. With `needs_copy`, the caller may change or free them as soon
  // as a save returns. With `is_local`, every process has all the shards of its own array.
  ShardedArraySource(std::string name, DType dtype, const Grid& shards, bool needs_copy,
                     bool is_local = false);

  // Adds a shard that this process holds. `data` is in C order, and `owner` keeps it alive.
  void add_shard(const Shape& origin, const std::byte* data, std::shared_ptr<void> owner);
  void add_shard(const Shape& origin, Fetch fetch);

  [[nodiscard]] bool needs_copy() const { return needs_copy_; }
  [[nodiscard]] bool is_local() const { return is_local_; }
  // Returns a task that copies a chunk to `place`, from where it is read once the task has run. Tasks may run
  // concurrently with each other, but nothing may run concurrently with this call.
  [[nodiscard]] std::function<void()> stage(std::int64_t chunk, std::byte* place) const;

  [[nodiscard]] bool has(std::int64_t chunk) const override;
  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t chunk) const override;

 private:
  class Reader;

  void fetch(std::int64_t chunk, std::byte* out) const;

  Grid shards_;
  bool needs_copy_;
  bool is_local_;
  std::map<std::int64_t, Fetch> fetches_;
  mutable std::unordered_map<std::int64_t, const std::byte*> staged_;
};

// Replicas share the writing of an array of this size or more. A smaller one comes from the first.
inline constexpr std::int64_t kLeastSharedBytes = kMiB;

// Every tensor of `tree` is a stored array. A process that holds none of the tree passes an empty one. Throws
// Error, on all processes, if their trees or `version`s differ, or if a chunk is held by none, unless the
// tree `is_piece`. The leaves `host_local` may differ between the processes, and all come from the first.
[[nodiscard]] orbax::ChunkOwnership assign_chunks(const Tree& tree, const std::string& version, bool is_piece,
                                                  const std::set<std::string>& host_local,
                                                  ProcessGroup& group);

}  // namespace tensorferry
