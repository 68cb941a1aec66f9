// The planner and the executor, on the hard case in miniature: each compressed chunk feeds every output.
#include <gtest/gtest.h>

#include <array>
#include <mutex>

#include "engine/run.h"
#include "engine/slab_sink.h"
#include "format/orbax/writer.h"
#include "format/safetensors/writer.h"
#include "outputs.h"
#include "samples.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kLayers = 16;
constexpr std::int64_t kChunks = 4;

class RecordingSink final : public SlabSink {
 public:
  RecordingSink(const std::vector<Tensor>& tensors, bool ordered)
      : SlabSink(tensors, 1), units(unit_count()), ordered_(ordered) {}

  [[nodiscard]] int writers() const override { return 3; }
  [[nodiscard]] bool is_ordered() const override { return ordered_; }

  void write(std::int64_t number, Bytes bytes) override {
    const std::scoped_lock lock(mutex_);
    units[number] = text_of(bytes);
    order.push_back(number);
  }

  std::vector<std::string> units;
  std::vector<std::int64_t> order;

 private:
  bool ordered_;
  std::mutex mutex_;
};

class HardCase : public testing::Test {
 protected:
  HardCase() { store_as(Source::Access::kCompressed); }

  void store_as(Source::Access access) {
    layers_.clear();
    wanted_.clear();
    // The last chunk is padded.
    const Grid grid{{500, kLayers, 512}, {128, kLayers, 512}};
    source_ = std::make_shared<ChunkedSource>(DType::kBfloat16, grid, access,
                                              Random(1).bytes(kChunks * volume(grid.cell) * 2));
    for (std::int64_t layer = 0; layer < kLayers; ++layer) {
      layers_.push_back(transpose(take(stored(source_), 1, layer), std::array{1, 0}));
      wanted_.push_back(text_of(read_tensor(layers_.back())));
    }
  }

  // Runs on several threads even where the budget would allow one. Returns the plan.
  Plan expect_right(std::int64_t memory, int threads, bool ordered) {
    RecordingSink sink(layers_, ordered);
    std::int64_t done = 0;
    const Resources resources{
        .memory = memory, .threads = 1, .progress = [&](std::int64_t now, std::int64_t all) {
          EXPECT_TRUE(done < now && now <= all);
          done = now;
        }};
    Plan plan = make_plan(sink, resources);
    EXPECT_LE(plan.memory_bytes(), memory);
    plan.budget.threads = threads;
    source_->opened = 0;
    run(sink, plan, resources);
    EXPECT_TRUE(sink.units == wanted_) << memory << " bytes, " << threads << " threads";
    EXPECT_EQ(sink.order.size(), kLayers);
    EXPECT_TRUE(!ordered || std::ranges::is_sorted(sink.order));
    EXPECT_EQ(done, plan.bytes);
    EXPECT_EQ(source_->unfinished, 0) << "a checksum went unverified";
    return plan;
  }

  void at_any_threads(std::int64_t memory, const std::function<void(const Plan&)>& check) {
    for (const int threads : {1, 2, 7}) {
      for (const bool ordered : {false, true}) check(expect_right(memory, threads, ordered));
    }
  }

  std::shared_ptr<ChunkedSource> source_;
  std::vector<Tensor> layers_;
  std::vector<std::string> wanted_;
};

constexpr std::int64_t kAmple = 64 * kMiB;
constexpr std::int64_t kTight = 7500 * kKiB;
constexpr std::int64_t kTiny = 5500 * kKiB;

TEST_F(HardCase, WithAmpleMemoryEachChunkIsDecodedOnce) {
  at_any_threads(kAmple, [&](const Plan& plan) {
    EXPECT_TRUE(plan.detours.empty());
    EXPECT_EQ(source_->opened, kChunks);
  });
}

TEST_F(HardCase, WithLessAChecksummedChunkIsReadAsOftenAsThePlanSays) {
  store_as(Source::Access::kChecksummed);
  at_any_threads(kTight, [&](const Plan& plan) {
    ASSERT_EQ(plan.detours.size(), 1);
    EXPECT_EQ(plan.detours[0].passes, 3);
    EXPECT_EQ(plan.scratch_bytes, 0);
    EXPECT_EQ(source_->opened, 3 * kChunks);
  });
}

TEST_F(HardCase, WithLessEachIsDecodedOnceIntoScratch) {
  for (const std::int64_t memory : {kTight, kTiny}) {
    at_any_threads(memory, [&](const Plan& plan) {
      ASSERT_EQ(plan.detours.size(), 1);
      EXPECT_TRUE(plan.detours[0].via_scratch);
      EXPECT_EQ(plan.scratch_bytes, 8 * kMiB);
      EXPECT_EQ(source_->opened, kChunks);
    });
  }
}

// A request for a strip of columns brings whole rows, so each strip that goes alone downloads the array anew.
TEST(RemoteArray, IsDownloadedOnceIntoScratchIfItsStripsDoNotFitTogether) {
  const auto source = std::make_shared<ChunkedSource>(DType::kBfloat16, one_cell({1024, 4096}),
                                                      Source::Access::kRandom, Random(1).bytes(8 * kMiB));
  source->remote = true;
  std::vector<Tensor> strips;
  std::vector<std::string> wanted;
  for (std::int64_t first = 0; first < 4096; first += 512) {
    strips.push_back(slice(stored(source), 1, first, first + 512));
    wanted.push_back(text_of(read_tensor(strips.back())));
  }
  for (const std::int64_t memory : {kAmple, kTight}) {
    RecordingSink sink(strips, false);
    const Resources resources{.memory = memory, .threads = 1};
    const Plan plan = make_plan(sink, resources);
    source->opened = 0;
    run(sink, plan, resources);
    EXPECT_TRUE(sink.units == wanted);
    EXPECT_EQ(plan.scratch_bytes, memory == kTight ? 8 * kMiB : 0);
    EXPECT_EQ(source->opened, 1) << memory;
  }
}

// Each band of rows takes a little of every chunk, and no one chunk is much to waste.
TEST(NarrowChunks, AreDecodedOnceForAllTheUnitsThatCrossThem) {
  constexpr std::int64_t kColumns = 128;
  const Grid grid{{2048, 32 * kColumns}, {2048, 32}};
  const auto source = std::make_shared<ChunkedSource>(DType::kBfloat16, grid, Source::Access::kCompressed,
                                                      Random(1).bytes(16 * kMiB));
  RecordingSink sink({stored(source)}, false);
  ASSERT_GT(sink.unit_count(), 2);
  const Resources resources{.memory = kAmple, .threads = 1};
  run(sink, make_plan(sink, resources), resources);
  EXPECT_EQ(source->opened, kColumns);
}

TEST_F(HardCase, CancellingStopsTheRun) {
  for (const std::int64_t memory : {kAmple, kTight, kTiny}) {
    RecordingSink sink(layers_, false);
    std::atomic<bool> cancel = false;
    const Resources resources{
        .memory = memory, .threads = 3, .progress = [&](auto, auto) { cancel = true; }, .cancel = &cancel};
    try {
      run(sink, make_plan(sink, resources), resources);
      ADD_FAILURE() << "it went on";
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), Error::Kind::kCancelled);
    }
    EXPECT_LE(sink.order.size(), sink.writers());
  }
}

TEST_F(HardCase, OutputDependsOnNeitherThreadsNorBudgetNorUnitsThatRunTwice) {
  Tree tree;
  for (const Tensor& layer : layers_) tree.push_back({{{std::to_string(tree.size())}}, layer});
  tree.push_back({{{"padded"}}, slice(reshape(stored(source_), {4000, 1024}), 0, 0, 1031)});
  tree.push_back({{{"small"}}, take(layers_[0], 0, 0)});
  const auto written = [&](int form, const Resources& resources, int runs) {
    const Location folder{std::make_shared<MemoryStore>(), "/out"};
    const OrbaxOptions options{form == 3 ? Compression::kZstd : Compression::kNone, form == 1 ? 2 : 3,
                               form < 3};
    const std::unique_ptr<Writer> writer =
        form == 0 ? safetensors::make_writer(tree, {}, "") : orbax::make_writer(tree, {}, options, {});
    Staging staging({folder});
    writer->begin(staging);
    for (int i = 0; i < runs; ++i) run(*writer, make_plan(*writer, resources), resources);
    writer->finish({});
    staging.commit();
    Files files = timeless(files_at(folder));
    files["checksums"] = read_sidecar(folder / kSidecarFile).chunks;
    return files;
  };
  for (int form = 0; form < 4; ++form) {
    const Files plain = written(form, {.memory = kAmple, .threads = 4}, 1);
    EXPECT_TRUE(written(form, {.memory = kTiny, .threads = 1}, 1) == plain) << form;
    EXPECT_TRUE(written(form, {.memory = kAmple, .threads = 2}, 2) == plain) << form;
  }
}

}  // namespace
}  // namespace tensorferry
