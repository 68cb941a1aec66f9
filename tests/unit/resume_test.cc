// Conversions that are cut at every step and resumed, by one process or by a cluster.
#include <gtest/gtest.h>

#include "fault_store.h"
#include "format/any/open.h"
#include "outputs.h"
#include "trees.h"
#include "view/gather.h"

namespace tensorferry {
namespace {

constexpr Store::Traits kBucket = bucket_with_parts_of(50 * kKiB);
constexpr int kUnits = 3;

// Runs each task twice, in two workers, as happens when the first is wrongly given up for dead.
class DoublingCluster final : public Cluster {
 public:
  DoublingCluster(Location source, Location destination, ConvertOptions options)
      : source_(std::move(source)), destination_(std::move(destination)), options_(std::move(options)) {
    options_.resources.progress = {};
  }

  int connect() override { return 2; }
  void start(const std::string& attempt_name, const std::vector<Task>& tasks) override {
    ticket_ = attempt_name;
    lots_ = tasks;
  }
  std::string collect() override {
    const Task task = lots_.back();
    lots_.pop_back();
    std::ignore = Worker(source_, destination_, options_, ticket_).write(task);
    return Worker(source_, destination_, options_, ticket_).write(task);
  }
  void stop() noexcept override {}

 private:
  Location source_;
  Location destination_;
  ConvertOptions options_;
  std::string ticket_;
  std::vector<Task> lots_;
};

class Resume : public testing::TestWithParam<OutputKind> {
 protected:
  using Outcome =
      std::map<std::string, std::pair<std::string, std::int64_t>>;  // values, and how many were rounded

  struct Try {
    bool resume = false;
    bool spread = false;
    int units = 0;  // that this process wrote
  };

  static ConvertReport write(const Location& source, const std::shared_ptr<Store>& store, Try& how) {
    const Location output{store, GetParam().path};
    const ConvertOptions options{
        .to = GetParam().to,
        .dtype = "bfloat16",
        .overwrite = true,
        .resume = how.resume,
        .orbax = GetParam().orbax,
        .resources = {.memory = 32 * kMiB, .threads = 1, .progress = [&](auto, auto) { ++how.units; }}};
    DoublingCluster cluster(source, output, options);
    return convert(source, output, options, how.spread ? &cluster : nullptr, kAfterEachUnit);
  }

  static Outcome outcome_of(const Location& source, const std::shared_ptr<Store>& store, Try& how) {
    const ConvertReport report = write(source, store, how);
    const Checkpoint written = open_checkpoint(Location{store, GetParam().path});
    EXPECT_TRUE(written.has_checksums);
    Outcome outcome;
    for (const Leaf& leaf : written.tree) outcome[join(leaf.path)].first = text_of(read_tensor(leaf.tensor));
    for (const Rounded& rounded : report.rounded) outcome[rounded.name].second = rounded.values;
    for (const auto& [path, content] : files_at({store, "/"}))
      EXPECT_EQ(path.find(kUnfinishedSuffix), std::string::npos) << path;
    return outcome;
  }

  // False if it had fewer steps.
  static bool kill(const Location& source, const std::shared_ptr<Store>& store, std::size_t step, Try& how) {
    const auto failing = std::make_shared<FaultStore>(store);
    failing->fail_after(step, FaultStore::Fault::kKill);
    const std::string error = error_of([&] { write(source, failing, how); });
    EXPECT_TRUE(error == "(no error)" || error.starts_with("cut at")) << error;
    return error != "(no error)";
  }

  void cut_everywhere(const Store::Traits& traits, bool first_spread, bool then_spread,
                      const std::function<void(MemoryStore&)>& after_cut) {
    Try unbroken;
    const Outcome wanted = outcome_of(source_, std::make_shared<MemoryStore>(traits), unbroken);
    ASSERT_EQ(unbroken.units, kUnits);
    ASSERT_GT(wanted.at("w0").second, 0);
    for (std::size_t step = 0; !HasFailure(); ++step) {
      SCOPED_TRACE(step);
      const auto store = std::make_shared<MemoryStore>(traits);
      Try first{.spread = first_spread};
      if (!kill(source_, store, step, first)) break;
      after_cut(*store);
      Try second{.resume = true, .spread = then_spread};
      EXPECT_TRUE(outcome_of(source_, store, second) == wanted);
      // A unit counts as progress once it is in the journal. Only the commit gives the journal up.
      if (!first_spread && !then_spread && first.units < kUnits) {
        EXPECT_LE(first.units + second.units, kUnits);
      }
    }
  }

  const Location source_ = source_of_units(kUnits, 1);
};

TEST_P(Resume, AfterAKill) {
  for (const Store::Traits& traits : {kDisk, kBucket})
    cut_everywhere(traits, false, false, [](MemoryStore&) {});
}

TEST_P(Resume, AfterAPowerCut) {
  cut_everywhere(kDisk, false, false, [](MemoryStore& disk) { disk.lose_power(); });
  Random random(2);
  cut_everywhere(kDisk, false, false,
                 [&](MemoryStore& disk) { disk.lose_power([&] { return !random.one_in(3); }); });
}

TEST_P(Resume, OnAClusterOrAwayFromOne) {
  for (const bool first_spread : {false, true}) {
    cut_everywhere(kDisk, first_spread, !first_spread, [](MemoryStore& disk) { disk.lose_power(); });
    cut_everywhere(kBucket, first_spread, !first_spread, [](MemoryStore&) {});
  }
}

// The second source has the same names and sizes, and is cut while it clears what the first has left.
TEST_P(Resume, TakesNothingFromAnAttemptThatWasReplaced) {
  const Location other = source_of_units(kUnits, 2);
  Try unbroken;
  const Outcome wanted = outcome_of(source_, std::make_shared<MemoryStore>(kDisk), unbroken);
  Random random(3);
  for (std::size_t step = 0; step < 30 && !HasFailure(); ++step) {
    SCOPED_TRACE(step);
    const auto disk = std::make_shared<MemoryStore>(kDisk);
    Try first;
    for (std::size_t cut = 0; first.units < 2; ++cut) kill(source_, disk, cut, first = {});
    const auto failing = std::make_shared<FaultStore>(disk);
    failing->fail_after(step, FaultStore::Fault::kKill);
    std::ignore = error_of([&] {
      convert(other, {failing, GetParam().path},
              {.to = GetParam().to, .dtype = "float16", .overwrite = true, .orbax = GetParam().orbax});
    });
    disk->lose_power([&] { return random.one_in(2); });
    Try last{.resume = true};
    const std::string error = error_of([&] { EXPECT_TRUE(outcome_of(source_, disk, last) == wanted); });
    EXPECT_TRUE(error == "(no error)" || error.find("--dtype was float16") != std::string::npos) << error;
  }
}

INSTANTIATE_TEST_SUITE_P(Outputs, Resume, testing::ValuesIn(output_kinds()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tensorferry
