// Brings the shards of a save into host memory: ahead of the writing as far as the staging memory goes, and
// otherwise a slab at a time, while they are written.
#pragma once
#include <list>
#include <mutex>
#include <unordered_map>

#include "engine/arena.h"
#include "engine/budget.h"
#include "train/sharded_array.h"

namespace tensorferry {

// For each leaf of a tree, this says which chunks of its stored array a process writes.
using OwnedChunks = std::vector<std::vector<bool>>;

// While a HostCopies lives, the arrays of its tree that need a copy are read through it.
class HostCopies {
 public:
  // `tree` must stay as it is until stage() has been called. The slabs that are copied on demand take up to
  // cache_bytes() of `budget`.
  HostCopies(const Tree& tree, const Budget& budget);
  HostCopies(const HostCopies&) = delete;
  ~HostCopies();

  struct Staged {
    std::int64_t bytes = 0;
    std::int64_t left_bytes = 0;  // what did not fit
  };

  // Copies the chunks `owned`, as far as they fit in `limit` bytes. The copies of all whole shards start
  // before any is awaited.
  Staged stage(const OwnedChunks& owned, std::int64_t limit, const std::atomic<bool>* cancel);

  // Returns whether reading `box` of `array` still needs the caller's data.
  [[nodiscard]] bool needs_caller(const Source& array, const Box& box) const;
  // Lets go of the caller's arrays, so that their devices can free them. Only what is staged stays readable.
  void release_arrays();

  // Returns the memory that reading what is not staged may take.
  [[nodiscard]] std::int64_t cache_bytes() const { return copies_on_demand_ ? budget_.memory_bytes / 4 : 0; }

 private:
  struct StagedShard {
    HostBox whole;
    std::map<std::int64_t, HostBox> slabs;
  };

  struct Array {
    Tensor tensor;
    const ShardedArraySource* source = nullptr;

    Grid slabs;  // of one shard; each is a whole number of tiles
    std::map<std::int64_t, StagedShard> staged;
  };

  struct Cached {
    std::tuple<const Array*, std::int64_t, std::int64_t> key;  // the shard's number, and the slab's
    HostBox copy;
    std::int64_t bytes;
  };

  struct Copy;

  Array* add(std::size_t leaf);

  [[nodiscard]] static std::vector<Copy> copies_of(Array& array, std::int64_t shard,
                                                   const std::vector<bool>& owned, std::int64_t room);
  void copy_from_devices(const std::vector<Copy>& copies, const std::atomic<bool>* cancel) const;
  void copy_in_memory(const std::vector<Copy>& copies);
  void supply(const Array& array, std::int64_t shard, const Box& box, const ShardedArraySource::Take& take);
  [[nodiscard]] HostBox on_demand(const Array& array, std::int64_t shard, std::int64_t slab);

  const Tree& tree_;
  Budget budget_;
  std::unordered_map<const Source*, Array> arrays_;

  bool copies_on_demand_ = false;
  std::optional<Arena> arena_;

  std::mutex mutex_;         // guards the cache
  std::list<Cached> cache_;  // the most recently used comes first
  std::int64_t cached_bytes_ = 0;
};

}  // namespace tensorferry
