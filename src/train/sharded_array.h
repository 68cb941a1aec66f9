// Presents an array in the caller's memory, or on its accelerators, as a stored array of Orbax tiles.
#pragma once
#include <functional>
#include <map>

#include "core/source.h"
#include "core/tree.h"

namespace tensorferry {

// A box of an array in host memory, in C order.
struct HostBox {
  const std::byte* data = nullptr;
  std::shared_ptr<void> owner;
};

// The processes that hold the same shard.
struct Replicas {
  int group = 0;  // the same for all shards that the same processes hold
  int turn = 0;   // this process's place among them
  int count = 1;
};

// One shard that this process holds. It has either `in_memory` or `start_copy`.
struct Shard {
  // Begins to copy a box of the shard, in the shard's own coordinates, and returns what waits for the copy.
  using StartCopy = std::function<std::function<HostBox()>(const Box& box)>;

  HostBox in_memory;
  StartCopy start_copy;
  bool can_be_cut = true;  // otherwise start_copy() takes only the whole shard
  Replicas replicas;
};

class ShardedArraySource final : public Source {
 public:
  // Says what the other processes have of the array.
  enum class Scope : std::uint8_t {
    kGlobal,  // their shards of it
    kDevice,  // a JAX array of their own, which must be equal, or nothing
    kHost,    // a NumPy array of their own, of which the first process's counts
  };

  // Serves the part `box` of a shard in its place. It calls `take` with each box in host memory that has a
  // part of it.
  using Take = std::function<void(const Box& held, const std::byte* data)>;
  using Supplier = std::function<void(std::int64_t shard, const Box& box, const Take& take)>;

  // `shards` cuts the array into equal parts. With `needs_copy`, the caller may change or free them as soon
  // as a save returns.
  ShardedArraySource(std::string name, DType dtype, const Grid& shards, bool needs_copy,
                     Scope scope = Scope::kHost);

  void add_shard(const Shape& origin, Shard shard);

  [[nodiscard]] bool needs_copy() const { return needs_copy_; }
  [[nodiscard]] Scope scope() const { return scope_; }
  [[nodiscard]] const Grid& shard_grid() const { return shard_grid_; }
  // Returns the shards that this process holds, by their numbers in shard_grid().
  [[nodiscard]] const std::map<std::int64_t, Shard>& shards() const { return shards_; }

  // A save calls these two, while nothing reads the array. After drop_shards(), only the supplier has data.
  void read_through(Supplier supplier) const { supplier_ = std::move(supplier); }
  void drop_shards() const;

  [[nodiscard]] bool has(std::int64_t chunk) const override;
  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t chunk) const override;
  // Packs a chunk, without its padding, into `out`.
  void fetch(std::int64_t chunk, std::byte* out) const;

 private:
  class Reader;

  void supply(std::int64_t number, const Box& box, const Take& take) const;

  Grid shard_grid_;
  bool needs_copy_;
  Scope scope_;
  mutable std::map<std::int64_t, Shard> shards_;
  mutable Supplier supplier_;
};

// Returns null if the leaf is not such an array.
[[nodiscard]] const ShardedArraySource* sharded_array_of(const Leaf& leaf);

// Calls `visit` with the number of each cell of `grid` that `box` overlaps, in ascending order.
void for_each_cell(const Grid& grid, const Box& box, const std::function<void(std::int64_t)>& visit);

// Returns what `box` and `frame` have in common, in coordinates that start at the origin of `frame`.
[[nodiscard]] Box part_within(const Box& box, const Box& frame);

// Copies what two boxes of one array have in common. Each is packed in C order.
void copy_overlap(const Box& from, const std::byte* source, const Box& to, std::byte* target,
                  std::int64_t element_size);

}  // namespace tensorferry
