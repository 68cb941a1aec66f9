// What a unit needs from storage, and which other units would want it read along with theirs.
#pragma once
#include <optional>
#include <unordered_set>

#include "core/sink.h"
#include "view/lower.h"

namespace tensorferry {

// The stored arrays that are decoded into scratch files, and can then be entered anywhere.
using Spilled = std::unordered_set<const Source*>;

// The transfers of one unit out of one chunk.
struct ChunkRead {
  const Source* source;
  std::int64_t chunk;
  // Where reading just this would be wasteful: the same for all needs that one read of the chunk can serve.
  std::optional<std::int64_t> read_key;
  std::span<Transfer> transfers;
};

[[nodiscard]] inline bool is_read_whole(const Source* source, const Spilled& spilled) {
  return source->access() != Source::Access::kRandom && !spilled.contains(source);
}

[[nodiscard]] inline bool is_downloaded(const Source* source, const Spilled& spilled) {
  return source->is_remote() && !spilled.contains(source);
}

// Fills `transfers`, each tagged with its tensor. The needs point into it.
[[nodiscard]] std::vector<ChunkRead> reads_of(const Sink& sink, const Unit& unit, const Spilled& spilled,
                                              Transfers& transfers);

}  // namespace tensorferry
