// Works out which chunks a unit reads, and which of those reads it should share with other units.
#pragma once
#include <functional>
#include <optional>
#include <unordered_set>

#include "core/sink.h"
#include "view/lower.h"

namespace tensorferry {

// The stored arrays that are decoded into scratch files, and can then be read at any offset.
using Spilled = std::unordered_set<const Source*>;

// The transfers of one unit out of one chunk.
struct ChunkRead {
  const Source* source;
  std::int64_t chunk;
  // Is set if this read would be wasteful alone. Reads of a chunk that have the same key can be served by
  // one.
  std::optional<std::int64_t> read_key;
  std::span<Transfer> transfers;
};

[[nodiscard]] inline bool is_read_whole(const Source* source, const Spilled& spilled) {
  return source->access() != Source::Access::kRandom && !spilled.contains(source);
}

[[nodiscard]] inline bool is_downloaded(const Source* source, const Spilled& spilled) {
  return source->is_remote() && !spilled.contains(source);
}

// Returns the reads that `unit` needs. They point into `transfers`, which this fills and tags with their
// tensors.
[[nodiscard]] std::vector<ChunkRead> reads_of(const Sink& sink, const Unit& unit, const Spilled& spilled,
                                              Transfers& transfers);

// The transfers of a batch's units out of one chunk, as far as one read serves them.
struct BatchRead {
  Transfers transfers;
  std::vector<std::size_t> units;  // the places in the batch of the units that wait for it
};

// Returns the reads of the batch with these units, the same ones at each call. `buffer_of` is called for each
// unit in turn, and says where its transfers go.
[[nodiscard]] std::vector<BatchRead> reads_of_batch(
    const Sink& sink, std::span<const std::uint32_t> units, const Spilled& spilled,
    const std::function<std::byte*(std::uint32_t number, const Unit& unit)>& buffer_of = {});

}  // namespace tensorferry
