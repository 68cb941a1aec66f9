#include "engine/needs.h"

#include <algorithm>

namespace tensorferry {
namespace {

// From this length on, a read costs its bytes more than its call.
constexpr std::int64_t kGoodRun = 32 * kKiB;

std::int64_t bytes_taken(const Need& need) {
  std::int64_t elements = 0;
  for (const Transfer& transfer : need.transfers) elements += transfer.walk.elements();
  return elements * size_of(need.source->dtype());
}

// `spare` is what the unit may still read for nothing. Over a network each chunk is a request too.
std::optional<std::int64_t> spot_in_whole(const Need& need, std::int64_t& spare) {
  const std::int64_t taken = bytes_taken(need);
  const std::int64_t waste =
      volume(need.source->grid().box(need.chunk).shape) * size_of(need.source->dtype()) - taken;
  if (16 * waste <= taken) return std::nullopt;
  if (need.source->is_remote() || waste > spare) return 0;
  spare -= waste;
  return std::nullopt;
}

// Needs that start within one good run of each other share a spot.
std::optional<std::int64_t> spot_in_random(const Need& need, bool is_remote) {
  const Shape& cell = need.source->grid().cell;
  const std::int64_t size = size_of(need.source->dtype());
  const std::int64_t good_run = is_remote ? kRemoteRunBytes : kGoodRun;
  const Box hull = hull_of(need.transfers);
  std::int64_t run = size;
  for (std::size_t axis = cell.size(); axis-- > 0;) {
    run *= hull.shape[axis];
    if (hull.shape[axis] < cell[axis]) break;
  }
  const std::int64_t spanned = volume(hull.shape) * size;
  const bool is_sparse = 3 * bytes_taken(need) < 2 * spanned;
  // One short run is cheap on a disk, and a whole request over a network.
  const bool is_cheap = run == spanned && (!is_remote || hull.shape == cell);
  if (!is_sparse && (run >= good_run || is_cheap)) return std::nullopt;
  const Shape strides = strides_of(cell, size);
  std::int64_t spot = 0;
  for (std::size_t axis = 0; axis < cell.size(); ++axis) {
    const std::int64_t together = std::max<std::int64_t>(good_run / strides[axis], 1);
    spot += hull.origin[axis] / together * together * strides[axis];
    if (strides[axis] <= good_run) break;
  }
  return spot;
}

// A unit may end one band of rows and begin the next. As one need, it would have the second downloaded twice.
void split_last_by_spot(std::vector<Need>& needs) {
  const Need all = needs.back();
  needs.pop_back();
  const auto spot_of = [&](Transfer& transfer) {
    return spot_in_random({all.source, all.chunk, {}, {&transfer, 1}}, true);
  };
  std::ranges::sort(all.transfers, {}, spot_of);
  for (Transfer& transfer : all.transfers) {
    const std::optional<std::int64_t> spot = spot_of(transfer);
    if (spot && &transfer != all.transfers.data() && needs.back().spot == spot) {
      needs.back().transfers = {needs.back().transfers.data(), &transfer + 1};
    } else {
      needs.push_back({all.source, all.chunk, spot, {&transfer, 1}});
    }
  }
}

}  // namespace

std::vector<Need> needs_of(const Sink& sink, const Unit& unit, const Spilled& spilled, Transfers& transfers) {
  transfers.clear();
  for (const Segment& segment : unit.segments) {
    const std::size_t first = transfers.size();
    lower(sink.tensors()[segment.tensor], segment.box, segment.layout, segment.offset, transfers);
    for (Transfer& transfer : std::span(transfers).subspan(first)) transfer.tag = segment.tensor;
  }
  const auto chunk_of = [](const Transfer& transfer) { return std::pair(transfer.source, transfer.chunk); };
  if (!std::ranges::is_sorted(transfers, {}, chunk_of)) std::ranges::sort(transfers, {}, chunk_of);
  std::vector<Need> needs;
  std::int64_t spare = unit.bytes / 16;
  for (auto first = transfers.begin(); first != transfers.end();) {
    const auto last = std::find_if(first, transfers.end(),
                                   [&](const Transfer& next) { return chunk_of(next) != chunk_of(*first); });
    Need& need = needs.emplace_back(Need{first->source, first->chunk, {}, {first, last}});
    const bool is_whole = is_read_whole(need.source, spilled);
    const bool is_remote = is_downloaded(need.source, spilled);
    need.spot = is_whole ? spot_in_whole(need, spare) : spot_in_random(need, is_remote);
    if (!is_whole && need.spot && is_remote) split_last_by_spot(needs);
    first = last;
  }
  return needs;
}

}  // namespace tensorferry
