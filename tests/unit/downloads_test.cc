// The joining of reads into ranges, their downloads, and the number of requests in flight.
#include <gtest/gtest.h>

#include <array>
#include <mutex>

#include "engine/concurrency.h"
#include "engine/fill.h"
#include "engine/ranges.h"
#include "engine/run.h"
#include "engine/slab_sink.h"
#include "format/flat_array.h"
#include "kernel/checksum.h"
#include "memory_store.h"
#include "samples.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry {
namespace {

constexpr Joining kGenerous{32 * kMiB, kGiB, kGiB};

TEST(Ranges, NeighborsShareOneAndAGapEndsIt) {
  const std::vector<ReadRange> pieces{
      {0, 0, 0, kMiB}, {0, 1, kMiB + 100, kMiB}, {0, 2, 3 * kMiB, kMiB}, {1, 3, 4 * kMiB, kMiB}};
  EXPECT_EQ(join_pieces(pieces, kGenerous, kMiB).ranges.size(), 3);
}

TEST(Ranges, ReadsAgainstTheFilesOrderHoldTheirBlocksOrGetRequestsOfTheirOwn) {
  std::vector<ReadRange> pieces;
  for (std::uint32_t read = 0; read < 8; ++read) pieces.push_back({0, read, (7 - read) * kMiB, kMiB});
  const Ranges joined = join_pieces(pieces, kGenerous, kMiB);
  EXPECT_EQ(joined.ranges.size(), 1);
  EXPECT_EQ(joined.peak, 8);
  const Ranges apart = join_pieces(pieces, {32 * kMiB, 0, 0}, kMiB);
  EXPECT_EQ(apart.ranges.size(), 8);
  EXPECT_EQ(apart.peak, 1);
}

TEST(Ranges, BytesThatTwoReadsNeedAreKeptForTheSecond) {
  const std::vector<ReadRange> pieces{{0, 0, 0, kMiB}, {0, 1, 8 * kMiB, kMiB}, {0, 2, 0, kMiB}};
  EXPECT_EQ(join_pieces(pieces, kGenerous, kMiB).blocks.size(), 2);
  EXPECT_EQ(join_pieces(pieces, {32 * kMiB, 0, 0}, kMiB).blocks.size(), 3);
}

// Returns the limit after a while on a link with these rates, in bytes a second.
int settled_limit(double connection_rate, double total_rate) {
  ConcurrencyLimit::Clock::time_point now;
  ConcurrencyLimit limit(2, kMostRequests, now);
  for (int round = 0; round < 2000; ++round) {
    const int busy = limit.value();
    const auto start = now;
    now += std::chrono::nanoseconds(
        static_cast<std::int64_t>(1e9 * kMiB / std::min(connection_rate, total_rate / busy)));
    for (int i = 0; i < busy; ++i) limit.count(kMiB, false, start, now);
  }
  return limit.value();
}

TEST(ConcurrencyLimit, FillsAFastLinkAndStaysLowOnASlowOne) {
  EXPECT_GE(settled_limit(100e6, 12.5e9), 125);
  EXPECT_GE(settled_limit(5e6, 60e6), 12);
  EXPECT_LE(settled_limit(5e6, 60e6), 40);
  EXPECT_LE(settled_limit(100e6, 2e6), 8);
}

class CollectingSink final : public SlabSink {
 public:
  CollectingSink(const std::vector<Tensor>& tensors, bool ordered)
      : SlabSink(tensors, 1), units(unit_count()), ordered_(ordered) {}

  [[nodiscard]] int writers() const override { return ordered_ ? 1 : 3; }
  [[nodiscard]] bool is_ordered() const override { return ordered_; }
  void write(std::int64_t number, Bytes bytes) override { units[number] = text_of(bytes); }

  std::vector<std::string> units;

 private:
  bool ordered_;
};

// Arrays of many sizes in one remote file, with and without checksums, and views that read them in odd ways.
class RemoteViews : public testing::Test {
 protected:
  RemoteViews() {
    const Location file{std::make_shared<MemoryStore>(Store::Traits{.renames = false, .is_remote = true}),
                        "/data"};
    const std::string bytes = Random(1).bytes(24 * kMiB);
    const std::unique_ptr<OutputFile> output = file.store->create(file.path, std::ssize(bytes));
    output->write(0, bytes_of(bytes));
    output->finish();
    const Extent all = whole_file(file).value();
    std::int64_t offset = 0;
    for (const auto& [rows, slab_rows] :
         {std::pair(3, 0), {2048, 2048}, {1500, 0}, {1, 1}, {1024, 128}, {1000, 0}}) {
      const Shape shape{rows, 2048};
      std::vector<std::uint32_t> crcs;
      for (std::int64_t row = 0; slab_rows > 0 && row < rows; row += slab_rows)
        crcs.push_back(crc32c(bytes_of(bytes).subspan(offset + row * 4096, slab_rows * 4096L)));
      const Grid slabs{shape, {slab_rows > 0 ? slab_rows : rows, 2048}};
      const Tensor array =
          flat_array("array", DType::kBfloat16, slabs, {all.file, offset, rows * 4096L}, crcs);
      offset += array.bytes();
      views_.insert(views_.begin(), transpose(array, std::array{1, 0}));
      views_.push_back(slice(array, 1, 100, 900));
    }
    for (const Tensor& view : views_) wanted_ += text_of(read_tensor(view));
  }

  std::vector<Tensor> views_;
  std::string wanted_;
};

TEST_F(RemoteViews, ArriveWithAnyMemoryThreadsAndOrder) {
  for (const std::int64_t mib : {8, 13, 20, 33, 70, 400}) {
    for (const auto& [threads, ordered] : {std::pair(1, false), {1, true}, {5, false}, {5, true}}) {
      CollectingSink sink(views_, ordered);
      const Resources resources{.memory = mib * kMiB, .threads = 1};
      Plan plan = make_plan(sink, resources);
      plan.budget.threads = threads;
      run(sink, plan, resources);
      std::string found;
      for (const std::string& unit : sink.units) found += unit;
      EXPECT_TRUE(found == wanted_) << mib << " MiB, " << threads << " threads, ordered: " << ordered;
    }
  }
}

TEST_F(RemoteViews, FillTheCallersBuffersWithAnyMemory) {
  Tree tree;
  for (const Tensor& view : views_) tree.push_back({{}, view});
  for (const std::int64_t mib : {8, 13, 33, 400}) {
    std::string found(wanted_.size(), '\0');
    std::vector<Request> requests;
    std::byte* next = bytes_in(found);
    for (const Leaf& leaf : tree) {
      requests.push_back({&leaf, whole(leaf.tensor.shape()), MutableBytes(next, leaf.tensor.bytes())});
      next += leaf.tensor.bytes();
    }
    fill(requests, {.memory = mib * kMiB});
    EXPECT_TRUE(found == wanted_) << mib << " MiB";
    EXPECT_EQ(chunks_to_fill(requests).size(), 5 + 8);
  }
}

}  // namespace
}  // namespace tensorferry
