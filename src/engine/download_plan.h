// Plans the requests that bring a Plan's remote data, so that they are few and long and no byte comes twice.
//
//   1. Each read of a chunk names the Pieces of remote files that it needs.
//   2. The reads are put in the order of their files, as far as the Plan allows.
//   3. That sequence is cut into Groups that share no request, and so can run side by side at their own pace.
//   4. A group's pieces are joined into ranges, each one request, which arrive in blocks (ranges.h).
//
// downloads.h runs the result.
#pragma once
#include "engine/plan.h"
#include "engine/ranges.h"
#include "store/extent.h"

namespace tensorferry {

struct DownloadPlan {
  static constexpr std::uint32_t kNone = ~0U;

  struct Read {
    std::uint32_t batch;  // an index into `batches`
    std::uint32_t group;
    std::size_t first_piece;
  };

  struct Group {
    std::uint32_t first_read = 0;
    std::uint32_t reads = 0;
    Joining joining;
    std::int64_t blocks = 0;       // with this many blocks of memory, it never waits for another group
    std::int64_t ranges = 0;       // how many requests it takes
    std::int64_t arena_bytes = 0;  // about how much of the arena it needs at once
  };

  // Says what one of a batch's reads has to wait for.
  struct Wait {
    std::uint32_t read = kNone;  // an index into `reads`
    bool is_follower = false;    // `read` is another one, which puts the chunk into its scratch file
  };

  struct Batch {
    std::size_t number;       // an index into Plan::batches
    std::vector<Wait> waits;  // in the order of reads_of_batch()
    std::uint32_t last_group = kNone;
    bool follows = false;  // it shares a group with the batch before it
  };

  enum class Order : std::uint8_t {
    kAny,      // the arena has space for all batches at once
    kByGroup,  // the batches of one group start in their order
    kStrict,   // all batches start in their order
  };

  Order order = Order::kStrict;
  std::vector<Batch> batches;
  std::vector<std::shared_ptr<const FileRef>> files;
  std::vector<ReadRange> pieces;  // in the order of their reads
  std::vector<Read> reads;        // those that have pieces
  std::vector<Group> groups;

  int threads = 1;  // these two are the Plan's
  std::int64_t arena_bytes = 0;

  // These share Plan::download_bytes.
  std::int64_t block_bytes = 0;
  std::int64_t blocks = 0;
  int connections = 0;
  int readers = 0;  // further threads, for the reads that wait for the network as they go
  std::int64_t reader_window_bytes = 0;

  bool needs_more_readers = false;  // the computing threads have to take such reads too

  [[nodiscard]] std::span<const ReadRange> pieces_of(const Group& group) const;
};

// Reads no tensor data, but may read the indexes of zarr shards.
[[nodiscard]] DownloadPlan plan_downloads(const Sink& sink, const Plan& plan);

// Returns the plan of one streamed read of all of `chunk`, within `memory`. It has no reads if the chunk is
// not remote, or if the memory is too little.
[[nodiscard]] DownloadPlan plan_download(const ChunkId& chunk, std::int64_t memory);

}  // namespace tensorferry
