// Brings arrays that are on accelerators, or in other processes, into host memory a block at a time.
//
// A job's threads ask for blocks in any order, while collectives must run in one order in all processes. So
// one thread in each process serves them. Whenever it lacks a block, or its job is over, it joins a round of
// the group. The round chooses one block, to which every process contributes the part that it holds.
#pragma once
#include <condition_variable>
#include <future>
#include <list>
#include <mutex>

#include "core/process_group.h"
#include "engine/arena.h"
#include "train/sharded_array.h"

namespace tensorferry {

// The processes that hold one tree between them.
struct TreeHolders {
  std::shared_ptr<ProcessGroup> group = std::make_shared<ProcessGroup>();
  int process_index = 0;  // JAX's, counted within the group
  // Prepares a collective, and returns what runs it. All processes give it buffers of one size, in which each
  // byte is zero or the same as in the others. The collective fills in the bytes that only others have.
  std::function<std::function<void()>(const std::shared_ptr<Arena>& buffer)> prepare_combining;
};

class BlockServer {
 public:
  // `holders` must outlive the server, which keeps up to `cache_bytes` of recent blocks.
  BlockServer(const TreeHolders& holders, std::int64_t cache_bytes)
      : holders_(holders), cache_bytes_(cache_bytes) {}

  // Returns the number of `array`, a ShardedArraySource. All processes add the same arrays with the same
  // blocks.
  std::size_t add(const Tensor& array, const Grid& blocks);

  // Returns whether this process has all of `box` among its own shards.
  [[nodiscard]] bool holds(const ShardedArraySource& array, const Box& box) const;

  // Runs `job`, and serves its calls of get() and those of the other processes until all their jobs are over.
  // Every process calls it. If one job throws, it throws in all.
  void serve(const std::function<void()>& job);

  // Waits for a block, which has the grid's full cell shape. Any thread of the job may call it.
  [[nodiscard]] HostBox get(std::size_t array, std::int64_t block);

 private:
  using Key = std::pair<std::size_t, std::int64_t>;  // the numbers of an array and of its block

  struct Array {
    Tensor tensor;
    const ShardedArraySource* source;
    Grid blocks;
  };

  struct Wanted {
    Key key;
    std::promise<HostBox> promise = {};
    std::shared_future<HostBox> block = promise.get_future().share();
  };

  void serve_until_all_are_done(std::future<void>& job);
  [[nodiscard]] std::optional<Key> next_remote_block();
  [[nodiscard]] HostBox copy_own_block(const Key& key);
  [[nodiscard]] HostBox combine_block(const Key& key);
  [[nodiscard]] std::shared_ptr<Arena> own_part(const Key& key);
  [[nodiscard]] std::function<std::pair<Box, HostBox>()> start_copy(const Array& array, std::int64_t shard,
                                                                    const Box& box);
  [[nodiscard]] std::int64_t bytes_of_block(const Key& key) const;
  void publish(const Key& key, const HostBox& block);
  void refuse_requests();

  const TreeHolders& holders_;
  std::int64_t cache_bytes_;
  std::vector<Array> arrays_;
  // These are the shards of the last array that could only be copied whole.
  std::pair<const Array*, std::map<std::int64_t, HostBox>> whole_shards_;

  std::mutex mutex_;  // guards all below
  std::condition_variable changed_;
  bool takes_requests_ = false;
  std::list<Wanted> wanted_;
  std::list<std::pair<Key, HostBox>> cache_;  // the most recently used comes first
  std::int64_t cached_bytes_ = 0;
};

}  // namespace tensorferry
