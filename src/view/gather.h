// Runs transfers: reads a chunk once, a window at a time, and hands each window to all that want a part of
// it.
#pragma once
#include <span>
#include <vector>

#include "view/lower.h"

namespace tensorferry {

// A window of this size stays in a core's cache between the read and the copy.
inline constexpr std::int64_t kWindowBytes = 256 * kKiB;

// Runs `transfers`, which are all from the chunk that `reader` reads, and then calls reader.finish().
// `window` is at least kWindowBytes long, and only as much of it is touched as helps.
void gather(std::span<Transfer> transfers, ChunkReader& reader, MutableBytes window);

// Appends the ranges of remote files that gather() reads for `transfers`, with the gaps that are not worth a
// second request. See Source::locate().
void locate_transfers(std::span<const Transfer> transfers, std::vector<Extent>& out);

// These read on the calling thread and outside any budget, so they are for small amounts.
void read_box(const Tensor& tensor, const Box& box, std::byte* out);
[[nodiscard]] std::vector<std::byte> read_tensor(const Tensor& tensor);

}  // namespace tensorferry
