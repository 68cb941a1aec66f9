#include "engine/chunk_reads.h"

#include <algorithm>
#include <map>

namespace tensorferry {
namespace {

// From this length on, a read's time goes to its bytes more than to its system call.
constexpr std::int64_t kGoodRun = 32 * kKiB;

std::int64_t bytes_taken(const ChunkRead& chunk_read) {
  std::int64_t elements = 0;
  for (const Transfer& transfer : chunk_read.transfers) elements += transfer.walk.elements();
  return elements * size_of(chunk_read.source->dtype());
}

// Returns the read key for a chunk that must be read in full. `spare` is how many bytes the unit may still
// waste. Over a network each chunk costs a request too. A unit in the caller's memory takes no room in a
// batch, so it shares every read that it can.
std::optional<std::int64_t> key_in_whole_chunk(const Unit& unit, const ChunkRead& chunk_read,
                                               std::int64_t& spare) {
  const std::int64_t taken = bytes_taken(chunk_read);
  const std::int64_t waste =
      volume(chunk_read.source->grid().box(chunk_read.chunk).shape) * size_of(chunk_read.source->dtype()) -
      taken;
  if (waste > 0 && unit.memory != nullptr) return 0;
  if (16 * waste <= taken) return std::nullopt;
  if (chunk_read.source->is_remote() || waste > spare) return 0;
  spare -= waste;
  return std::nullopt;
}

// Returns the read key for a chunk with random access. Reads that start within one good run of each other
// share a key.
std::optional<std::int64_t> key_in_random_chunk(const ChunkRead& chunk_read, bool is_remote) {
  const Shape& cell = chunk_read.source->grid().cell;
  const std::int64_t size = size_of(chunk_read.source->dtype());
  const std::int64_t good_run = is_remote ? kRemoteRunBytes : kGoodRun;
  const Box hull = hull_of(chunk_read.transfers);
  std::int64_t run = size;
  for (std::size_t axis = cell.size(); axis-- > 0;) {
    run *= hull.shape[axis];
    if (hull.shape[axis] < cell[axis]) break;
  }
  const std::int64_t spanned = volume(hull.shape) * size;
  const bool is_sparse = 3 * bytes_taken(chunk_read) < 2 * spanned;
  // One short run is cheap on a disk, but costs a request over a network.
  const bool is_cheap = run == spanned && (!is_remote || hull.shape == cell);
  if (!is_sparse && (run >= good_run || is_cheap)) return std::nullopt;
  const Shape strides = strides_of(cell, size);
  std::int64_t read_key = 0;
  for (std::size_t axis = 0; axis < cell.size(); ++axis) {
    const std::int64_t together = std::max<std::int64_t>(good_run / strides[axis], 1);
    read_key += hull.origin[axis] / together * together * strides[axis];
    if (strides[axis] <= good_run) break;
  }
  return read_key;
}

// Splits the last read by read key. A unit may end one band of rows and begin the next, and a single read
// would have the second band downloaded twice.
void split_last_by_key(std::vector<ChunkRead>& chunk_reads) {
  const ChunkRead all = chunk_reads.back();
  chunk_reads.pop_back();
  const auto key_of = [&](Transfer& transfer) {
    return key_in_random_chunk({all.source, all.chunk, {}, {&transfer, 1}}, true);
  };
  std::ranges::sort(all.transfers, {}, key_of);
  for (Transfer& transfer : all.transfers) {
    const std::optional<std::int64_t> read_key = key_of(transfer);
    if (read_key && &transfer != all.transfers.data() && chunk_reads.back().read_key == read_key) {
      chunk_reads.back().transfers = {chunk_reads.back().transfers.data(), &transfer + 1};
    } else {
      chunk_reads.push_back({all.source, all.chunk, read_key, {&transfer, 1}});
    }
  }
}

}  // namespace

std::vector<ChunkRead> reads_of(const Sink& sink, const Unit& unit, const Spilled& spilled,
                                Transfers& transfers) {
  transfers.clear();
  for (const Segment& segment : unit.segments) {
    const std::size_t first = transfers.size();
    lower(sink.tensors()[segment.tensor], segment.box, segment.layout, segment.offset, transfers);
    for (Transfer& transfer : std::span(transfers).subspan(first)) transfer.tag = segment.tensor;
  }
  const auto chunk_of = [](const Transfer& transfer) { return std::pair(transfer.source, transfer.chunk); };
  if (!std::ranges::is_sorted(transfers, {}, chunk_of)) std::ranges::sort(transfers, {}, chunk_of);
  std::vector<ChunkRead> chunk_reads;
  std::int64_t spare = unit.bytes / 16;
  for (auto first = transfers.begin(); first != transfers.end();) {
    const auto last = std::find_if(first, transfers.end(),
                                   [&](const Transfer& next) { return chunk_of(next) != chunk_of(*first); });
    ChunkRead& chunk_read =
        chunk_reads.emplace_back(ChunkRead{first->source, first->chunk, {}, {first, last}});
    const bool is_whole = is_read_whole(chunk_read.source, spilled);
    const bool is_remote = is_downloaded(chunk_read.source, spilled);
    chunk_read.read_key =
        is_whole ? key_in_whole_chunk(unit, chunk_read, spare) : key_in_random_chunk(chunk_read, is_remote);
    if (!is_whole && chunk_read.read_key && is_remote) split_last_by_key(chunk_reads);
    first = last;
  }
  return chunk_reads;
}

std::vector<BatchRead> reads_of_batch(
    const Sink& sink, std::span<const std::uint32_t> units, const Spilled& spilled,
    const std::function<std::byte*(std::uint32_t number, const Unit& unit)>& buffer_of) {
  std::vector<BatchRead> reads;
  std::map<std::pair<ChunkId, std::int64_t>, std::size_t> shared;
  Transfers transfers;
  for (std::size_t place = 0; place < units.size(); ++place) {
    const Unit unit = sink.unit(units[place]);
    std::byte* buffer = buffer_of ? buffer_of(units[place], unit) : nullptr;
    for (const ChunkRead& chunk_read : reads_of(sink, unit, spilled, transfers)) {
      const ChunkId chunk(chunk_read.source, chunk_read.chunk);
      const std::optional<std::int64_t> read_key =
          is_read_whole(chunk_read.source, spilled) ? 0 : chunk_read.read_key;
      const std::size_t index =
          read_key ? shared.try_emplace({chunk, *read_key}, reads.size()).first->second : reads.size();
      if (index == reads.size()) reads.emplace_back();
      reads[index].units.push_back(place);
      for (Transfer& transfer : chunk_read.transfers)
        reads[index].transfers.emplace_back(std::move(transfer)).buffer = buffer;
    }
  }
  return reads;
}

}  // namespace tensorferry
