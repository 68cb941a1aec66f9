#include "engine/ranges.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "store/store.h"

namespace tensorferry {
namespace {

// Waiting for a later read costs a range only one block, so it may wait this many times the join distance.
constexpr std::int64_t kWaitFactor = 4;
// The search for a run that takes a piece goes back this far.
constexpr std::size_t kMostCandidates = 16;

// Pieces that are downloaded as one stretch of a file.
struct Run {
  std::vector<std::uint32_t> pieces;
  ReadRange last;              // the piece that reaches furthest
  std::int64_t last_time = 0;  // when that piece is read
  std::int64_t latest = 0;     // the latest time at which a part of the run is first needed
};

// Returns the time of each piece, which is the bytes of the reads before its own.
std::vector<std::int64_t> times_of(std::span<const ReadRange> pieces) {
  std::vector<std::int64_t> times(pieces.size());
  std::int64_t bytes = 0;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    times[i] = i > 0 && pieces[i].read == pieces[i - 1].read ? times[i - 1] : bytes;
    bytes += pieces[i].length;
  }
  return times;
}

bool may_join(const Run& run, const ReadRange& piece, std::int64_t time, const Joining& joining) {
  if (piece.offset < run.last.offset || !are_neighbors(run.last, piece)) return false;
  if (piece.offset < run.last.end()) return std::abs(time - run.last_time) <= joining.retain_distance;
  return run.latest - time <= joining.join_distance &&
         time - run.latest <= kWaitFactor * joining.join_distance;
}

std::vector<Run> runs_of(std::span<const ReadRange> pieces, const Joining& joining) {
  const std::vector<std::int64_t> times = times_of(pieces);
  std::vector<std::uint32_t> order(pieces.size());
  std::iota(order.begin(), order.end(), 0);
  if (!joining.is_streamed)
    std::ranges::sort(order, {},
                      [&](std::uint32_t i) { return std::tuple(pieces[i].file, pieces[i].offset, i); });
  std::vector<Run> runs;
  for (const std::uint32_t i : order) {
    const ReadRange& piece = pieces[i];
    const auto candidates =
        std::span(runs).last(std::min(runs.size(), joining.is_streamed ? 1 : kMostCandidates));
    const auto run = std::find_if(candidates.rbegin(), candidates.rend(), [&](const Run& other) {
      return may_join(other, piece, times[i], joining);
    });
    if (run == candidates.rend()) {
      runs.push_back({{i}, piece, times[i], times[i]});
      continue;
    }
    run->pieces.push_back(i);
    if (piece.end() <= run->last.end()) continue;
    run->last = piece;
    run->last_time = times[i];
    run->latest = std::max(run->latest, times[i]);
  }
  return runs;
}

// Cuts a run into blocks, and those evenly into ranges.
void add_run(const Run& run, std::span<const ReadRange> pieces, std::int64_t range_bytes,
             std::int64_t block_bytes, Ranges& out) {
  const std::int64_t start = pieces[run.pieces.front()].offset;
  const std::int64_t length = run.last.end() - start;
  const std::int64_t blocks = ceil_div(length, block_bytes);
  const std::int64_t ranges = std::clamp<std::int64_t>((length + range_bytes / 2) / range_bytes, 1, blocks);
  const auto first_block = static_cast<std::uint32_t>(out.blocks.size());
  for (std::int64_t range = 0; range < ranges; ++range) {
    const auto first = static_cast<std::uint32_t>(out.blocks.size());
    for (std::int64_t block = blocks * range / ranges; block < blocks * (range + 1) / ranges; ++block) {
      out.blocks.push_back(
          {start + block * block_bytes, std::min(block_bytes, length - block * block_bytes)});
    }
    out.ranges.push_back({run.last.file, first, static_cast<std::uint32_t>(out.blocks.size())});
  }
  for (const std::uint32_t i : run.pieces) {
    for (ReadRange rest = pieces[i]; rest.length > 0;) {
      const auto block = static_cast<std::uint32_t>((rest.offset - start) / block_bytes);
      const std::int64_t count = std::min(rest.length, start + (block + 1) * block_bytes - rest.offset);
      out.uses.push_back({{rest.file, rest.read, rest.offset, count}, first_block + block});
      rest.offset += count;
      rest.length -= count;
    }
  }
}

// Gives the blocks their turns, and finds the peak.
void schedule_blocks(Ranges& out) {
  const std::uint32_t first_read = out.uses.front().piece.read;
  std::vector<std::uint32_t> due(out.blocks.size(), ~0U);
  std::vector<std::uint32_t> last_use(out.blocks.size(), 0);
  for (const Ranges::Use& use : out.uses) {
    due[use.block] = std::min(due[use.block], use.piece.read - first_read);
    last_use[use.block] = use.piece.read - first_read;
  }
  for (const Ranges::Range& range : out.ranges) {
    for (std::uint32_t block = range.end_block - 1; block > range.first_block; --block)
      due[block - 1] = std::min(due[block - 1], due[block]);
  }
  std::vector<std::uint32_t> order(out.blocks.size());
  std::iota(order.begin(), order.end(), 0);
  std::vector<std::int64_t> held(out.uses.back().piece.read - first_read + 2);
  for (const std::uint32_t block : order) {
    // A block in a gap has no use, and may end its range.
    if (due[block] == ~0U) due[block] = block > 0 ? due[block - 1] : 0;
    ++held[due[block]];
    --held[std::max(last_use[block], due[block]) + 1];
  }
  std::partial_sum(held.begin(), held.end(), held.begin());
  out.peak = std::ranges::max(held);
  std::ranges::stable_sort(order, {}, [&](std::uint32_t block) { return due[block]; });
  for (std::uint32_t turn = 0; turn < order.size(); ++turn) out.blocks[order[turn]].turn = turn;
}

}  // namespace

bool are_neighbors(const ReadRange& piece, const ReadRange& next) {
  const std::int64_t most = std::clamp(std::min(piece.length, next.length) / 32, kPageBytes, kRemoteRunBytes);
  return piece.file == next.file && next.offset - piece.end() <= most;
}

Ranges join_pieces(std::span<const ReadRange> pieces, const Joining& joining, std::int64_t block_bytes) {
  Ranges out;
  for (const Run& run : runs_of(pieces, joining)) add_run(run, pieces, joining.range_bytes, block_bytes, out);
  if (joining.is_streamed) {
    for (std::uint32_t block = 0; block < out.blocks.size(); ++block) out.blocks[block].turn = block;
    out.peak = 1;
    return out;
  }
  std::ranges::sort(out.uses, {}, [](const Ranges::Use& use) {
    return std::tuple(use.piece.read, use.piece.file, use.piece.offset);
  });
  schedule_blocks(out);
  return out;
}

}  // namespace tensorferry
