// Groups a sink's units into batches that share their reads, within the memory budget.
//
// Units that draw on one chunk form a batch if they fit in memory together, and the chunk is then read once.
// If they do not, the chunk is decoded once for each batch. Where that would be many times over, its array is
// decoded once into a scratch file instead, from which any part can be read alone.
#pragma once
#include "engine/budget.h"
#include "engine/needs.h"
#include "tensorferry/convert.h"

namespace tensorferry {

using ChunkId = std::pair<const Source*, std::int64_t>;

struct Batch {
  std::size_t first;  // its units are order[first] to order[first + count - 1]
  std::size_t count;
  std::int64_t bytes;              // of their buffers
  std::vector<ChunkId> last_uses;  // spilled chunks that no later batch reads
};

struct Plan {
  Budget budget;
  std::vector<std::uint32_t> order;
  std::vector<Batch> batches;
  Spilled spilled;
  std::vector<Detour> detours;
  std::int64_t bytes = 0;  // of tensor data
  int readers = 0;         // further threads, which keep reads from a remote store in flight
  std::int64_t reader_window_bytes = 0;
  std::int64_t arena_bytes = 0;
  std::int64_t scratch_bytes = 0;

  [[nodiscard]] std::int64_t memory_bytes() const;
};

// Reads no tensor data.
[[nodiscard]] Plan make_plan(const Sink& sink, const Resources& resources);

// The bytes of tensor data in `unit`.
[[nodiscard]] std::int64_t payload_of(const Sink& sink, const Unit& unit);

// The room that a unit's buffer takes.
[[nodiscard]] std::int64_t footprint_of(const Unit& unit);

}  // namespace tensorferry
