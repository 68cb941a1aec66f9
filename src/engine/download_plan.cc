#include "engine/download_plan.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>

#include "core/error.h"
#include "core/parallel.h"
#include "core/stop.h"
#include "engine/concurrency.h"
#include "view/gather.h"

namespace tensorferry {
namespace {

// A request of this length spends about a tenth of its time on latency.
constexpr std::int64_t kRangeBytes = 32 * kMiB;
// A small job gets shorter ranges, so that it still has many connections. It gets half as many if it is tiny
// or overlaps with the next of its series, and only a few if they are known to be fast.
constexpr std::int64_t kLeastRanges = 16;
constexpr std::int64_t kLeastRangesIfFast = 4;
constexpr std::int64_t kTinyJobBytes = 32 * kMiB;
constexpr std::int64_t kShortestRangeBytes = kRemoteRunBytes;
// A streamed read gets shorter ones too, if the memory would not hold this many of them.
constexpr std::int64_t kLeastStreamedRanges = 6;
// With fewer connections than this, one long request is faster than the short ones that they could overlap.
constexpr int kLeastConnectionsToSplit = 3;

// These bound what a group's blocks take to describe, and how long a connection waits for the next read.
constexpr std::int64_t kMostGroupBytes = 16 * kGiB;
constexpr std::int64_t kMostJoinDistance = 512 * kMiB;

// With less memory than this, each read makes its own requests.
constexpr std::int64_t kLeastDownloadBytes = 3 * kMiB;
// A reader has a connection of its own, and perhaps zstd's state.
constexpr std::int64_t kPlainReaderBytes = kMiB;
constexpr std::int64_t kDecodingReaderBytes = 4 * kMiB;
constexpr int kUsualReaders = 32;
constexpr int kLocatingThreads = 8;

using Pieces = boost::container::small_vector<ReadRange, 1>;
using Position = std::pair<std::uint32_t, std::int64_t>;

Position position_of(const ReadRange& piece) { return {piece.file, piece.offset}; }

// One of a batch's reads, with what it needs from the network.
struct Located {
  std::uint32_t batch;  // an index into Plan::batches
  std::uint32_t index;  // its place among the batch's reads
  ChunkId chunk;
  Pieces pieces;
  bool is_streamed = false;
};

void locate_chunk(const ChunkId& chunk, std::vector<Extent>& extents) {
  chunk.first->locate(chunk.second, 0, chunk.first->chunk_bytes(), extents);
}

// Makes one piece of those that follow each other and touch.
void merge_touching(Located& read) {
  auto last = read.pieces.begin();
  for (const ReadRange& piece : read.pieces) {
    if (piece.file == last->file && piece.offset >= last->offset && piece.offset <= last->end()) {
      last->length = std::max(last->end(), piece.end()) - last->offset;
    } else {
      *++last = piece;
    }
  }
  read.pieces.erase(last + 1, read.pieces.end());
}

class DownloadPlanner {
 public:
  explicit DownloadPlanner(const Plan& plan) : plan_(plan) {
    out_.threads = plan.budget.threads;
    out_.arena_bytes = plan.arena_bytes;
    out_.block_bytes = plan.download_bytes >= 128 * kMiB ? kMiB : 256 * kKiB;
  }

  DownloadPlan plan_sink(const Sink& sink) {
    std::int64_t all_batches = 0;
    for (std::size_t number = 0; number < plan_.batches.size(); ++number) {
      out_.batches.push_back({number});
      all_batches += plan_.batches[number].bytes;
    }
    if (plan_.spilled.empty() && !sink.is_ordered())
      out_.order = all_batches <= plan_.arena_bytes ? Order::kAny : Order::kByGroup;
    if (plan_.download_bytes < kLeastDownloadBytes) return std::move(out_);
    locate_reads(sink);
    return plan_located();
  }

  DownloadPlan plan_chunk(const ChunkId& chunk) {
    if (plan_.download_bytes < kLeastDownloadBytes) return std::move(out_);
    out_.order = Order::kAny;
    out_.batches.push_back({0, {{}}});
    Located read{0, 0, chunk, pieces_of([&](std::vector<Extent>& extents) { locate_chunk(chunk, extents); }),
                 true};
    out_.files = files_;
    add(std::move(read));
    return plan_located();
  }

 private:
  using Order = DownloadPlan::Order;
  static constexpr std::uint32_t kNone = DownloadPlan::kNone;

  DownloadPlan plan_located() {
    share_memory();
    sort_reads();
    if (out_.reads.empty()) return std::move(out_);
    link_pieces();
    cut_groups();
    return std::move(out_);
  }

  void locate_reads(const Sink& sink) {
    std::vector<std::vector<Located>> found(plan_.batches.size());
    parallel_for(found.size(), kLocatingThreads,
                 [&](std::size_t batch) { found[batch] = locate_batch(sink, batch); });
    // The files are numbered in the order of their use, whichever thread came to them first.
    std::vector<std::uint32_t> renumbered(files_.size(), kNone);
    std::map<ChunkId, std::size_t> first_uses;
    for (std::vector<Located>& reads : found) {
      for (Located& read : std::exchange(reads, {})) {
        if (plan_.spilled.contains(read.chunk.first)) {
          const auto [first, is_new] =
              first_uses.try_emplace(read.chunk, read.pieces.empty() ? kNone : located_.size());
          if (!is_new && first->second != kNone)
            followers_.emplace_back(read.batch, read.index, first->second);
          if (!is_new) continue;
        }
        for (ReadRange& piece : read.pieces) {
          if (renumbered[piece.file] == kNone) {
            renumbered[piece.file] = out_.files.size();
            out_.files.push_back(files_[piece.file]);
          }
          piece.file = renumbered[piece.file];
        }
        add(std::move(read));
      }
    }
  }

  std::vector<Located> locate_batch(const Sink& sink, std::uint32_t number) {
    StopScope::throw_if_stopped();
    const std::vector<BatchRead> reads =
        reads_of_batch(sink, plan_.units_of(plan_.batches[number]), plan_.spilled);
    out_.batches[number].waits.resize(reads.size());
    std::vector<Located> located;
    for (std::uint32_t index = 0; index < reads.size(); ++index) {
      const Transfer& first = reads[index].transfers.front();
      if (!first.source->is_remote()) continue;
      const ChunkId chunk(first.source, first.chunk);
      const auto locate = [&](std::vector<Extent>& extents) {
        plan_.spilled.contains(first.source) ? locate_chunk(chunk, extents)
                                             : locate_transfers(reads[index].transfers, extents);
      };
      located.push_back({number, index, chunk, pieces_of(locate)});
    }
    return located;
  }

  // A chunk that is damaged has no pieces, and its read says so.
  Pieces pieces_of(const std::function<void(std::vector<Extent>&)>& locate) {
    std::vector<Extent> extents;
    if (refusal_of([&] { locate(extents); })) return {};
    Pieces pieces;
    for (const Extent& extent : extents) {
      if (extent.length > 0) pieces.push_back({number_of(extent.file), 0, extent.offset, extent.length});
    }
    return pieces;
  }

  std::uint32_t number_of(const std::shared_ptr<const FileRef>& file) {
    const std::scoped_lock lock(mutex_);
    const auto [known, is_new] = file_numbers_.try_emplace(file->identity(), files_.size());
    if (is_new) files_.push_back(file);
    return known->second;
  }

  // A read is streamed if it is too large to wait in memory until all of it is there.
  void add(Located read) {
    std::int64_t blocks = 0;
    for (const ReadRange& piece : read.pieces) {
      blocks += ceil_div(piece.length, out_.block_bytes);
      all_bytes_ += piece.length;
    }
    read.is_streamed =
        read.is_streamed || blocks * out_.block_bytes > std::min(kRangeBytes, plan_.download_bytes / 8);
    if (read.is_streamed || read.pieces.empty()) {
      ++waiting_reads_;
      decodes_ = decodes_ || read.chunk.first->access() == Source::Access::kCompressed;
    }
    if (read.pieces.empty()) return;
    if (!read.is_streamed) std::ranges::sort(read.pieces, {}, position_of);
    merge_touching(read);
    located_.push_back(std::move(read));
  }

  void share_memory() {
    const std::int64_t all = plan_.download_bytes;
    out_.reader_window_bytes = std::min(plan_.budget.window_bytes, kMiB);
    const std::int64_t each =
        out_.reader_window_bytes + (decodes_ ? kDecodingReaderBytes : kPlainReaderBytes);
    const std::int64_t wanted =
        std::min<std::int64_t>(waiting_reads_, std::max(kUsualReaders, plan_.budget.threads));
    out_.readers = static_cast<int>(std::min(wanted, all / (located_.empty() ? 2 : 4) / each));
    out_.needs_more_readers = out_.readers < std::min<std::int64_t>(wanted, plan_.budget.threads + 1);
    const std::int64_t usual =
        std::clamp<std::int64_t>(all / 5 / kConnectionBytes, kUsualReaders, kMostRequests);
    out_.connections = static_cast<int>(std::min(usual, all / 3 / kConnectionBytes));
    out_.blocks = (all - out_.readers * each - out_.connections * kConnectionBytes) / out_.block_bytes;
    std::int64_t least_ranges =
        all_bytes_ < kTinyJobBytes || plan_.link != nullptr ? kLeastRanges / 2 : kLeastRanges;
    if (plan_.link != nullptr && plan_.link->has_fast_connections) least_ranges = kLeastRangesIfFast;
    range_bytes_ = std::clamp(ceil_div(all_bytes_, least_ranges), kShortestRangeBytes, kRangeBytes);
  }

  // Puts the batches in the order of their data. The small pieces of a batch may lie anywhere.
  void sort_batches() {
    std::vector<std::int64_t> longest(out_.batches.size());
    for (const Located& read : located_) {
      for (const ReadRange& piece : read.pieces)
        longest[read.batch] = std::max(longest[read.batch], piece.length);
    }
    std::vector<std::optional<Position>> starts(out_.batches.size());
    for (const Located& read : located_) {
      for (const ReadRange& piece : read.pieces) {
        if (4 * piece.length < longest[read.batch]) continue;
        starts[read.batch] = std::min(starts[read.batch].value_or(position_of(piece)), position_of(piece));
      }
    }
    std::ranges::stable_sort(out_.batches, {},
                             [&](const DownloadPlan::Batch& batch) { return starts[batch.number]; });
  }

  void sort_reads() {
    if (out_.order != Order::kStrict) sort_batches();
    std::vector<std::uint32_t> place(out_.batches.size());
    for (std::uint32_t i = 0; i < place.size(); ++i) place[out_.batches[i].number] = i;
    std::vector<std::uint32_t> order(located_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](std::uint32_t i) {
      const Located& read = located_[i];
      const bool is_free = out_.order == Order::kAny;
      // A streamed read is a group of its own. The long ones go first if they can, so as not to end last.
      return std::tuple(is_free ? 0 : place[read.batch], read.is_streamed != is_free,
                        position_of(read.pieces.front()), i);
    });
    for (const std::uint32_t i : order) {
      const Located& read = located_[i];
      const auto number = static_cast<std::uint32_t>(out_.reads.size());
      out_.batches[place[read.batch]].waits[read.index].read = number;
      out_.reads.push_back({place[read.batch], 0, out_.pieces.size()});
      is_streamed_.push_back(read.is_streamed);
      for (const ReadRange& piece : read.pieces) out_.pieces.emplace_back(piece).read = number;
    }
    for (const auto& [batch, index, first] : followers_) {
      const Located& leader = located_[first];
      out_.batches[place[batch]].waits[index] = {out_.batches[place[leader.batch]].waits[leader.index].read,
                                                 true};
    }
    located_ = {};
  }

  // Notes which reads would like to share a group, since their pieces are neighbors or overlap.
  void link_pieces() {
    std::vector<ReadRange> sorted;
    std::ranges::copy_if(out_.pieces, std::back_inserter(sorted),
                         [&](const ReadRange& piece) { return !is_streamed_[piece.read]; });
    std::ranges::sort(sorted, {},
                      [](const ReadRange& piece) { return std::pair(position_of(piece), piece.read); });
    last_sharer_.resize(out_.reads.size());
    for (auto first = sorted.begin(); first != sorted.end();) {
      auto last = first + 1;
      for (auto furthest = first; last != sorted.end() && are_neighbors(*furthest, *last); ++last) {
        if (last->end() > furthest->end()) furthest = last;
      }
      link_run({first, last});
      first = last;
    }
    std::ranges::sort(links_);
  }

  // Where the reads may go in any order, a run is cut here into even ranges, which then end at the same time.
  void link_run(std::span<const ReadRange> run) {
    const std::int64_t start = run.front().offset;
    const std::int64_t length = std::ranges::max(run, {}, &ReadRange::end).end() - start;
    const std::int64_t part =
        out_.order == Order::kAny ? ceil_div(length, ceil_div(length, range_bytes_)) : length;
    const auto part_of = [&](const ReadRange& piece) {
      return (piece.offset + piece.length / 2 - start) / part;
    };
    const ReadRange* furthest = run.data();
    for (const ReadRange& piece : run.subspan(1)) {
      const auto [earlier, later] = std::minmax(furthest->read, piece.read);
      const bool overlaps = piece.offset < furthest->end();
      if (overlaps) last_sharer_[earlier] = std::max(last_sharer_[earlier], later);
      if (overlaps || part_of(piece) == part_of(*furthest)) links_.emplace_back(later, earlier);
      if (piece.end() > furthest->end()) furthest = &piece;
    }
  }

  // A group ends once it has nothing more to gain from the reads after it, or its ranges are long enough.
  void cut_groups() {
    const auto count = static_cast<std::uint32_t>(out_.reads.size());
    std::vector<std::uint32_t> last_neighbor(count);
    for (const auto& [later, earlier] : links_) last_neighbor[earlier] = later;
    std::vector<std::int64_t> batch_bytes_left(out_.batches.size());
    for (const ReadRange& piece : out_.pieces) batch_bytes_left[out_.reads[piece.read].batch] += piece.length;

    struct Growing {
      std::uint32_t first = 0;
      std::uint32_t last_neighbor = 0;
      std::uint32_t last_sharer = 0;
      std::int64_t bytes = 0;
      std::int64_t runs = 0;
    } group;
    auto link = links_.begin();
    for (std::uint32_t read = 0; read < count; ++read) {
      const std::uint32_t batch = out_.reads[read].batch;
      for (const ReadRange& piece : out_.pieces_of({read, 1})) {
        group.bytes += piece.length;
        ++group.runs;
        batch_bytes_left[batch] -= piece.length;
      }
      for (; link != links_.end() && link->first == read; ++link)
        group.runs -= link->second >= group.first ? 1 : 0;
      group.last_neighbor = std::max(group.last_neighbor, last_neighbor[read]);
      group.last_sharer = std::max(group.last_sharer, last_sharer_[read]);
      bool ends = group.last_neighbor <= read;
      if (out_.order != Order::kAny) {
        ends = ends || group.bytes >= group.runs * range_bytes_;
        // A group that starts inside one batch and goes on into the next ties the groups' batches into a
        // chain, along which they can only start one after the other.
        const bool starts_inside =
            group.first > 0 && out_.reads[group.first - 1].batch == out_.reads[group.first].batch;
        ends = batch_bytes_left[batch] == 0 ? ends || (starts_inside && out_.order == Order::kByGroup)
                                            : ends && out_.reads[group.first].batch == batch &&
                                                  batch_bytes_left[batch] >= range_bytes_ / 2;
        ends = ends && group.last_sharer <= read;
      }
      if (ends || group.bytes >= kMostGroupBytes || read + 1 == count || is_streamed_[read] ||
          is_streamed_[read + 1]) {
        add_group(group.first, read + 1);
        group = {read + 1};
      }
    }
  }

  void add_group(std::uint32_t first, std::uint32_t end) {
    const auto number = static_cast<std::uint32_t>(out_.groups.size());
    DownloadPlan::Group& group = out_.groups.emplace_back(DownloadPlan::Group{first, end - first});
    for (std::uint32_t read = first; read < end; ++read) {
      out_.reads[read].group = number;
      DownloadPlan::Batch& batch = out_.batches[out_.reads[read].batch];
      if (std::exchange(batch.last_group, number) != kNone || out_.order == Order::kAny) continue;
      batch.follows = read > first;
      const std::int64_t bytes = plan_.batches[batch.number].bytes;
      group.arena_bytes =
          out_.order == Order::kStrict ? group.arena_bytes + bytes : std::max(group.arena_bytes, bytes);
    }
    group.joining = {range_bytes_, kMostJoinDistance, kMostGroupBytes, is_streamed_[first]};
    if (group.joining.is_streamed && out_.connections >= kLeastConnectionsToSplit) {
      group.joining.range_bytes = std::clamp(out_.blocks * out_.block_bytes / kLeastStreamedRanges,
                                             kShortestRangeBytes, range_bytes_);
    }
    const Ranges ranges = fit_joining(out_.pieces_of(group), group.joining);
    group.ranges = std::ssize(ranges.ranges);
    // One more block arrives while a read is decoded.
    group.blocks = std::min({ranges.peak + 1, std::ssize(ranges.blocks), out_.blocks});
  }

  // Shortens the distances of `joining` until the ranges fit the memory. It gives up long requests before it
  // downloads anything twice. With distances of 0 each read stands alone, and one read always fits.
  Ranges fit_joining(std::span<const ReadRange> pieces, Joining& joining) const {
    const auto halved = [&](std::int64_t distance) { return distance > out_.block_bytes ? distance / 2 : 0; };
    Ranges ranges = join_pieces(pieces, joining, out_.block_bytes);
    if (ranges.peak <= out_.blocks) return ranges;
    Joining unjoined = joining;
    unjoined.join_distance = 0;
    while (unjoined.retain_distance > 0 && join_pieces(pieces, unjoined, out_.block_bytes).peak > out_.blocks)
      unjoined.retain_distance = halved(unjoined.retain_distance);
    joining.retain_distance = unjoined.retain_distance;
    while (true) {
      ranges = join_pieces(pieces, joining, out_.block_bytes);
      if (ranges.peak <= out_.blocks || joining.join_distance == 0) return ranges;
      joining.join_distance = halved(joining.join_distance);
    }
  }

  const Plan& plan_;
  DownloadPlan out_;

  std::mutex mutex_;  // guards the next two while the reads are located
  std::map<FileRef::Identity, std::uint32_t> file_numbers_;
  std::vector<std::shared_ptr<const FileRef>> files_;

  std::vector<Located> located_;
  // Holds the batch and the index of each later read of a spilled chunk, and the first one's place in
  // located_.
  std::vector<std::tuple<std::uint32_t, std::uint32_t, std::size_t>> followers_;
  std::int64_t all_bytes_ = 0;
  std::int64_t waiting_reads_ = 0;  // the reads that are streamed or make their own requests
  bool decodes_ = false;            // one of those is compressed
  std::int64_t range_bytes_ = 0;

  // These go by the index into DownloadPlan::reads.
  std::vector<bool> is_streamed_;
  std::vector<std::uint32_t> last_sharer_;                      // the last read that needs some of its bytes
  std::vector<std::pair<std::uint32_t, std::uint32_t>> links_;  // a later read, and its earlier neighbor
};

}  // namespace

std::span<const ReadRange> DownloadPlan::pieces_of(const Group& group) const {
  const std::size_t next = group.first_read + group.reads;
  const std::size_t first = reads[group.first_read].first_piece;
  return std::span(pieces).subspan(first,
                                   (next < reads.size() ? reads[next].first_piece : pieces.size()) - first);
}

DownloadPlan plan_downloads(const Sink& sink, const Plan& plan) {
  return DownloadPlanner(plan).plan_sink(sink);
}

DownloadPlan plan_download(const ChunkId& chunk, std::int64_t memory) {
  Plan plan{{.threads = 1}};
  plan.download_bytes = memory;
  return DownloadPlanner(plan).plan_chunk(chunk);
}

}  // namespace tensorferry
