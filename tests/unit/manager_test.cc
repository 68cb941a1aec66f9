// A training run that loses its power at every step, and one of several processes.
#include "run/manager.h"

#include <gtest/gtest.h>

#include <barrier>

#include "core/parallel.h"
#include "fault_store.h"
#include "memory_store.h"
#include "ops/state/held_array.h"
#include "samples.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kShardBytes = 48;
constexpr std::int64_t kSteps = 4;

std::string values_of(std::int64_t step) { return Random(step).bytes(2 * kShardBytes); }

// One array in two shards, of which a process holds `shards`.
Tree state_at(std::int64_t step, const std::vector<std::int64_t>& shards = {0, 1}) {
  const auto values = std::make_shared<std::string>(values_of(step));
  auto array =
      std::make_shared<HeldArray>("w", DType::kUint8, Grid{{2, kShardBytes}, {1, kShardBytes}}, true);
  for (const std::int64_t shard : shards)
    array->add_shard({shard, 0}, bytes_in(*values) + shard * kShardBytes, values);
  return {{{{"w"}}, stored(array)}};
}

ManagerOptions options_on(const std::shared_ptr<Store>& store, const std::string& local_folder) {
  ManagerOptions options{
      .retention = {1}, .local_retention = {1}, .resources = {.memory = 4 * kMiB, .threads = 1}};
  if (!local_folder.empty()) options.local_folder = {store, local_folder};
  return options;
}

// The step that a restore took, or -1. Its values are checked.
std::int64_t resume(Manager& manager, std::optional<std::int64_t> step = {}) {
  std::vector<std::string> notes;
  std::string values;
  const auto read = [&](const Checkpoint& checkpoint) {
    values = text_of(read_tensor(checkpoint.tree.at(0).tensor));
  };
  const std::int64_t taken = manager.restore(step, read, notes).value_or(-1);
  EXPECT_TRUE(taken < 0 || values == values_of(taken)) << "step " << taken;
  return taken;
}

class PowerCut : public testing::TestWithParam<std::string> {
 protected:
  static Manager manager_on(const std::shared_ptr<Store>& store,
                            const std::string& local_folder = GetParam()) {
    return {{store, "/runs/a"},
            options_on(store, local_folder),
            std::make_shared<Peers>(),
            std::make_shared<Peers>()};
  }

  // Returns the last step that was acknowledged.
  static std::int64_t train(const std::shared_ptr<Store>& store, std::int64_t first) {
    std::int64_t step = first;
    try {
      for (Manager manager = manager_on(store); step < kSteps; ++step) {
        manager.save(step, state_at(step), "{}", "");
        manager.wait();
      }
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), Error::Kind::kIo) << error.what();
    }
    return step - 1;
  }

  static void expect_survival(const std::shared_ptr<Store>& disk, std::int64_t acknowledged) {
    Manager without_local = manager_on(disk, "");
    EXPECT_GE(resume(without_local), acknowledged);
    Manager manager = manager_on(disk);
    for (const std::int64_t step : manager.steps()) EXPECT_EQ(resume(manager, step), step);
    const std::int64_t resumed = resume(manager);
    manager.wait();
    EXPECT_EQ(train(disk, resumed + 1), kSteps - 1);
    EXPECT_EQ(resume(manager), kSteps - 1);
  }
};

TEST_P(PowerCut, EveryListedStepIsWholeAndNoAcknowledgedStepIsLost) {
  const auto watched = std::make_shared<FaultStore>(std::make_shared<MemoryStore>());
  ASSERT_EQ(train(watched, 0), kSteps - 1);
  Random random(7);
  for (std::size_t cut = 0; cut < watched->steps().size() && !HasFailure(); ++cut) {
    for (const bool some_names_survive : {false, true}) {
      SCOPED_TRACE(fmt::format("step {}: {}", cut, watched->steps()[cut]));
      const auto disk = std::make_shared<MemoryStore>();
      const auto failing = std::make_shared<FaultStore>(disk);
      failing->fail_after(cut, FaultStore::Fault::kKill);
      const std::int64_t acknowledged = train(failing, 0);
      disk->lose_power([&] { return some_names_survive && random.one_in(2); });
      expect_survival(disk, acknowledged);
    }
  }
}

TEST_P(PowerCut, InABucketEveryListedStepIsWholeAndLeftoversGo) {
  constexpr Store::Traits kBucket{.renames = false, .concurrency = 1};
  const auto watched = std::make_shared<FaultStore>(std::make_shared<MemoryStore>(kBucket));
  ASSERT_EQ(train(watched, 0), kSteps - 1);
  for (std::size_t cut = 0; cut < watched->steps().size() && !HasFailure(); ++cut) {
    SCOPED_TRACE(fmt::format("step {}: {}", cut, watched->steps()[cut]));
    const auto bucket = std::make_shared<MemoryStore>(kBucket);
    const auto failing = std::make_shared<FaultStore>(bucket);
    failing->fail_after(cut, FaultStore::Fault::kKill);
    expect_survival(bucket, train(failing, 0));
    Manager manager = manager_on(bucket);
    manager.save(kSteps, state_at(kSteps), "{}", "");
    manager.wait();
    EXPECT_EQ(bucket->list("/runs/a").size(), 1);
  }
}

INSTANTIATE_TEST_SUITE_P(Tiers, PowerCut, testing::Values("", "/fast"));

TEST(TwoTiers, AStepThatNeverReachedThePersistentFolderIsCopiedAtTheNextStart) {
  const auto disk = std::make_shared<MemoryStore>();
  ManagerOptions options = options_on(disk, "/fast");
  options.interval = 2;
  options.local_retention = {2};
  const auto job = [&] {
    return Manager({disk, "/run"}, options, std::make_shared<Peers>(), std::make_shared<Peers>());
  };
  {
    Manager first = job();
    for (const std::int64_t step : {2, 3}) first.save(step, state_at(step), "{}", "");
    first.wait();
  }
  disk->remove("/run/2");
  {
    Manager second = job();
    EXPECT_EQ(resume(second), 3);
  }
  disk->remove("/fast");
  Manager third = job();
  EXPECT_EQ(resume(third), 2);
}

TEST(TwoTiers, SoIsAStepThatWasForced) {
  const auto disk = std::make_shared<MemoryStore>();
  ManagerOptions options = options_on(disk, "/fast");
  options.interval = 100;
  const auto job = [&] {
    return Manager({disk, "/run"}, options, std::make_shared<Peers>(), std::make_shared<Peers>());
  };
  job().save(7, state_at(7), "{}", "", {.force = true, .waits = true});
  disk->remove("/run/7");
  {
    Manager second = job();
    EXPECT_EQ(resume(second), 7);
  }
  disk->remove("/fast");
  Manager third = job();
  EXPECT_EQ(resume(third), 7);
}

TEST(Tier, CopiesOfTheBestStepAreNotTheRun) {
  const auto disk = std::make_shared<MemoryStore>();
  put({disk, "/run/best_100/_CHECKPOINT_METADATA"}, "{}");
  const Tier tier({disk, "/run"});
  EXPECT_TRUE(tier.steps().empty());
  EXPECT_EQ(tier.place_of(5).path, "/run/5");
}

// Two threads stand for two processes.
class ThreadPeers final : public Peers {
 public:
  struct Room {
    std::barrier<> all_here{2};
    std::vector<std::string> messages{2};
  };

  ThreadPeers(Room& room, std::size_t rank) : room_(room), rank_(rank) {}
  [[nodiscard]] int rank() const override { return static_cast<int>(rank_); }
  [[nodiscard]] int size() const override { return 2; }

 private:
  std::vector<std::string> exchange(const std::string& message) override {
    room_.messages[rank_] = message;
    room_.all_here.arrive_and_wait();
    std::vector<std::string> messages = room_.messages;
    room_.all_here.arrive_and_wait();
    return messages;
  }

  Room& room_;
  std::size_t rank_;
};

// Step 2 goes to both tiers and step 3 only to the local one, of which the first process's is then wiped.
void expect_resume_after_a_wipe(bool is_replicated, std::int64_t expected) {
  const auto disk = std::make_shared<MemoryStore>();
  std::array<ThreadPeers::Room, 2> rooms;
  const auto job = [&](const std::function<void(Manager&, std::int64_t)>& work) {
    parallel_for(2, 2, [&](std::size_t rank) {
      ManagerOptions options = options_on(disk, fmt::format("/fast{}", rank));
      options.interval = 2;
      Manager manager({disk, "/run"}, options, std::make_shared<ThreadPeers>(rooms[0], rank),
                      std::make_shared<ThreadPeers>(rooms[1], rank));
      work(manager, static_cast<std::int64_t>(rank));
    });
  };
  job([&](Manager& manager, std::int64_t rank) {
    for (const std::int64_t step : {2, 3})
      manager.save(step, is_replicated ? state_at(step) : state_at(step, {rank}), "{}", "");
    manager.wait();
  });
  disk->remove("/fast0");
  job([&](Manager& manager, std::int64_t /*rank*/) { EXPECT_EQ(resume(manager), expected); });
}

TEST(TwoProcesses, ResumeFromALocalStepOfWhichOneReplicaSurvives) { expect_resume_after_a_wipe(true, 3); }

TEST(TwoProcesses, PassOverALocalStepThatLostAShard) { expect_resume_after_a_wipe(false, 2); }

}  // namespace
}  // namespace tensorferry
