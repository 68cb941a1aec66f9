// The planner groups a sink's units into batches that share their reads, within the memory budget.
//
//   1. It divides the memory between threads, downloads and buffers (budget.h).
//   2. It lowers each unit to reads of chunks, and links the units that should share a read (chunk_reads.h).
//   3. It grows batches along those links while they fit. A chunk is read once for each batch that uses it.
//   4. If an array would be read too many times, it marks the array as spilled and goes back to step 2. Such
//      an array is decoded once into scratch files, from which any part can be read alone (spill.h).
//   5. It orders the batches so that few spilled chunks exist at once, and sizes the arena.
#pragma once
#include "engine/budget.h"
#include "engine/chunk_reads.h"
#include "engine/concurrency.h"
#include "tensorferry/convert.h"

namespace tensorferry {

struct Batch {
  std::size_t first;  // its units are order[first] to order[first + count - 1]
  std::size_t count;
  std::int64_t bytes;              // the size of their buffers
  std::vector<ChunkId> last_uses;  // spilled chunks that no later batch reads
};

struct Plan {
  Budget budget;
  std::vector<std::uint32_t> order;
  std::vector<Batch> batches;
  Spilled spilled;
  std::vector<Detour> detours;
  std::int64_t bytes = 0;           // bytes of tensor data
  std::int64_t download_bytes = 0;  // the memory for what is on its way from a remote store
  int writers = 0;                  // the most writes in flight
  std::int64_t arena_bytes = 0;
  std::int64_t sink_bytes = 0;  // see Sink::own_memory()
  std::int64_t scratch_bytes = 0;
  LinkHistory* link = nullptr;  // the caller may set it

  [[nodiscard]] std::span<const std::uint32_t> units_of(const Batch& batch) const {
    return std::span(order).subspan(batch.first, batch.count);
  }
  [[nodiscard]] std::int64_t memory_bytes() const;
};

// Returns the plan for `sink`. Reads no tensor data.
[[nodiscard]] Plan make_plan(const Sink& sink, const Resources& resources);

// Returns the space that a unit's buffer takes in the arena.
[[nodiscard]] std::int64_t footprint_of(const Unit& unit);

}  // namespace tensorferry
