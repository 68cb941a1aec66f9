// A training run that loses its power at every step, and one of several processes.
#include "train/manager.h"

#include <gtest/gtest.h>

#include "core/parallel.h"
#include "core/stop.h"
#include "fault_store.h"
#include "memory_store.h"
#include "samples.h"
#include "thread_group.h"
#include "train/sharded_array.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kShardBytes = 48;
constexpr std::int64_t kSteps = 4;

std::string values_of(std::int64_t step) { return Random(step).bytes(2 * kShardBytes); }

// One array in two shards, of which a process holds `shards`.
Tree state_at(std::int64_t step, const std::vector<std::int64_t>& shards = {0, 1}, Replicas replicas = {}) {
  const auto values = std::make_shared<std::string>(values_of(step));
  auto array = std::make_shared<ShardedArraySource>(
      "w", DType::kUint8, Grid{{2, kShardBytes}, {1, kShardBytes}}, true, ShardedArraySource::Scope::kGlobal);
  for (const std::int64_t shard : shards)
    array->add_shard({shard, 0},
                     {.in_memory = {bytes_in(*values) + shard * kShardBytes, values}, .replicas = replicas});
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
            std::make_shared<ProcessGroup>(),
            std::make_shared<ProcessGroup>()};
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
    return Manager({disk, "/run"}, options, std::make_shared<ProcessGroup>(),
                   std::make_shared<ProcessGroup>());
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
    return Manager({disk, "/run"}, options, std::make_shared<ProcessGroup>(),
                   std::make_shared<ProcessGroup>());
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

// Jobs of one process on one disk.
class Jobs : public testing::Test {
 protected:
  [[nodiscard]] Manager job(const std::string& local_folder = "", std::int64_t keep = 0) const {
    ManagerOptions options = options_on(disk_, local_folder);
    options.retention = {keep};
    options.interval = interval_;
    return {
        {run_store_, "/run"}, options, std::make_shared<ProcessGroup>(), std::make_shared<ProcessGroup>()};
  }

  static bool save_now(Manager& manager, std::int64_t step, bool force = false) {
    return manager.save(step, state_at(step), "{}", "", {.force = force, .waits = true});
  }

  void save_steps(std::initializer_list<std::int64_t> steps) const {
    Manager manager = job();
    for (const std::int64_t step : steps) save_now(manager, step);
  }

  [[nodiscard]] std::string names_in(const std::string& folder) const {
    std::string names;
    for (const Entry& entry : disk_->list(folder)) names += (names.empty() ? "" : " ") + entry.name;
    return names;
  }

  // Saves steps into /fast while the run's store refuses every write, and then lets it recover.
  void save_without_copies(std::initializer_list<std::int64_t> steps) {
    const auto failing = std::make_shared<FaultStore>(disk_);
    failing->fail_after(0, FaultStore::Fault::kKill);
    run_store_ = failing;
    Manager manager = job("/fast");
    for (const std::int64_t step : steps) EXPECT_THROW(save_now(manager, step), Error);
    run_store_ = disk_;
  }

  std::shared_ptr<MemoryStore> disk_ = std::make_shared<MemoryStore>();
  std::shared_ptr<Store> run_store_ = disk_;
  std::int64_t interval_ = 1;
  std::vector<std::string> notes_;
};

TEST_F(Jobs, DamageCountsOnlyIfASecondReadMeetsItToo) {
  for (const char* local_folder : {"", "/fast"}) {
    for (const int bad_reads : {1, 4}) {
      disk_->remove("/run");
      disk_->remove("/fast");
      Manager manager = job(local_folder);
      for (const std::int64_t step : {1, 2}) save_now(manager, step);
      int left = bad_reads;
      const auto read = [&](const Checkpoint& checkpoint) {
        if (checkpoint.step == 2 && left-- > 0) throw damaged("a bad answer");
      };
      notes_.clear();
      EXPECT_EQ(manager.restore({}, read, notes_), bad_reads == 1 ? 2 : 1);
      EXPECT_EQ(notes_.empty(), bad_reads == 1);
    }
  }
}

TEST_F(Jobs, ADamagedStepThatAnotherJobSavedAnewIsNotSetAside) {
  save_steps({1, 2});
  put({disk_, "/run/2/default/_METADATA"}, "?");
  Manager manager = job();
  EXPECT_EQ(resume(manager), 1);
  save_steps({2});
  EXPECT_THROW(save_now(manager, 2), Error);
  EXPECT_EQ(names_in("/run"), "1 2 2.damaged");
  EXPECT_EQ(manager.steps(), (std::set<std::int64_t>{1, 2}));
}

TEST_F(Jobs, AReaderWhoseStepIsRetiredTakesTheNewerOneOrIsToldSo) {
  Manager trainer = job("", 1);
  Manager reader = job();
  std::int64_t newest = 0;
  for (const Error::Kind kind : {Error::Kind::kDamaged, Error::Kind::kIo, Error::Kind::kInvalid}) {
    save_now(trainer, ++newest);
    std::int64_t doomed = newest;
    const auto read = [&](const Checkpoint& checkpoint) {
      if (checkpoint.step != doomed) return;
      save_now(trainer, ++newest);
      throw Error(kind, "a file is gone");
    };
    EXPECT_EQ(reader.restore({}, read, notes_), doomed + 1);
    doomed = newest;
    try {
      reader.restore(doomed, read, notes_);
      ADD_FAILURE();
    } catch (const Error& error) {
      EXPECT_EQ(first_line(error),
                fmt::format("step {} was removed from /run while it was being read", doomed));
    }
  }
  EXPECT_TRUE(notes_.empty());
}

TEST_F(Jobs, AReaderWhoseRunIsEmptiedDoesNotStartAfresh) {
  save_steps({1});
  const auto read = [&](const Checkpoint& /*checkpoint*/) {
    disk_->remove("/run/1");
    throw damaged("a file is gone");
  };
  EXPECT_THROW(job().restore({}, read, notes_), Error);
}

TEST_F(Jobs, EveryDueStepIsCopiedWhicheverCallResumes) {
  const std::vector<std::function<void(Manager&)>> calls{
      [](Manager& manager) { EXPECT_EQ(resume(manager), 4); },
      [](Manager& manager) { EXPECT_EQ(resume(manager, 2), 2); }, [](Manager& /*manager*/) {}};
  for (const auto& call : calls) {
    disk_->remove("/run");
    disk_->remove("/fast");
    save_without_copies({1, 2, 3});
    save_steps({4});
    Manager manager = job("/fast");
    call(manager);
    save_now(manager, 5);
    EXPECT_EQ(names_in("/run"), "1 2 3 4 5");
    EXPECT_EQ(names_in("/fast"), "5 tensorferry-run.txt");
    for (const std::int64_t step : {1, 2, 3}) EXPECT_EQ(resume(manager, step), step);
  }
}

TEST_F(Jobs, ACopyThatFailedIsTriedAgainByTheNextWait) {
  const auto failing = std::make_shared<FaultStore>(disk_);
  run_store_ = failing;
  Manager manager = job("/fast");
  failing->fail_after(0, FaultStore::Fault::kKill);
  for (const std::int64_t step : {1, 2}) EXPECT_THROW(save_now(manager, step), Error);
  failing->fail_after(kMiB, FaultStore::Fault::kKill);
  manager.wait();
  EXPECT_EQ(names_in("/run"), "1 2");
}

TEST_F(Jobs, ARetiredStepIsNotBroughtBackEvenByAJobThatKeepsAll) {
  ManagerOptions options = options_on(disk_, "/fast");
  options.local_retention = {2};
  Manager first({disk_, "/run"}, options, std::make_shared<ProcessGroup>(), std::make_shared<ProcessGroup>());
  for (const std::int64_t step : {1, 2}) save_now(first, step);
  Manager second = job("/fast");
  EXPECT_EQ(resume(second), 2);
  second.wait();
  EXPECT_EQ(names_in("/fast"), "1 2 tensorferry-run.txt");
  EXPECT_EQ(names_in("/run"), "2");
}

TEST_F(Jobs, ACopyFailsIfAnotherJobHasSavedTheStepMeanwhile) {
  const auto failing = std::make_shared<FaultStore>(disk_);
  run_store_ = failing;
  Manager manager = job("/fast");
  run_store_ = disk_;
  failing->fail_after(0, FaultStore::Fault::kKill);
  EXPECT_THROW(save_now(manager, 1), Error);
  failing->fail_after(kMiB, FaultStore::Fault::kKill);
  save_steps({1});
  const Files theirs = files_at({disk_, "/run"});
  EXPECT_THROW(manager.wait(), Error);
  manager.wait();
  EXPECT_EQ(files_at({disk_, "/run"}), theirs);
}

TEST_F(Jobs, ForcingTheLastStepCopiesOnlyThisJobsSave) {
  interval_ = 100;
  Manager manager = job("/fast");
  save_now(manager, 1);
  EXPECT_FALSE(manager.save(1, state_at(1), "{}", "", {.force = true}));
  EXPECT_EQ(names_in("/run"), "1");

  save_now(manager, 2);
  Manager other = job();
  save_now(other, 2, true);
  EXPECT_THROW(save_now(manager, 2, true), Error);

  save_now(manager, 3);
  Manager twin = job("/fast");
  twin.save(3, state_at(0), "{}", "", {.waits = true});
  EXPECT_TRUE(save_now(manager, 3, true));
  EXPECT_EQ(resume(other), 3);
}

TEST_F(Jobs, ALocalFolderBelongsToOneRunUntilItIsEmptied) {
  Manager first = job("/fast");
  Manager second({disk_, "/other"}, options_on(disk_, "/fast"), std::make_shared<ProcessGroup>(),
                 std::make_shared<ProcessGroup>());
  save_now(first, 1);
  for (const bool is_claimed : {true, false}) {
    if (!is_claimed) disk_->remove("/fast/tensorferry-run.txt");
    const Files before = files_at({disk_, "/fast"});
    EXPECT_THROW(save_now(second, 1), Error);
    EXPECT_THROW(resume(second), Error);
    EXPECT_THROW(std::ignore = second.peek(1), Error);
    EXPECT_EQ(files_at({disk_, "/fast"}), before);
    EXPECT_EQ(resume(first), 1);
  }
  save_now(first, 2);
  disk_->remove("/fast");
  save_now(second, 1);
  EXPECT_THROW(save_now(first, 3), Error);
}

TEST_F(Jobs, OneTierMayLieInTheOtherButNotInThePlaceOfAStep) {
  for (const char* local_folder : {"/run/7", "/run/7/fast", "/run/checkpoints"})
    EXPECT_THROW(static_cast<void>(job(local_folder)), Error);
  for (const char* folder : {"/fast/7", "/fast/process-0"}) {
    EXPECT_THROW(Manager({disk_, folder}, options_on(disk_, "/fast"), std::make_shared<ProcessGroup>(),
                         std::make_shared<ProcessGroup>()),
                 Error);
  }
  for (const char* local_folder : {"/run/local_9", "/run/local"}) {
    disk_->remove("/run");
    Manager manager = job(local_folder, 1);
    for (const std::int64_t step : {1, 2}) save_now(manager, step);
    EXPECT_EQ(job(local_folder).steps(), std::set<std::int64_t>{2});
  }
}

TEST_F(Jobs, AStoppedWaitLeavesTheSaveGoing) {
  std::promise<void> gate;
  auto array = std::make_shared<ShardedArraySource>("w", DType::kUint8, Grid{{1}, {1}}, false);
  static constexpr std::byte kValue{7};
  const auto wait = [opened = gate.get_future().share()] {
    opened.wait();
    return HostBox{&kValue};
  };
  array->add_shard({0}, {.start_copy = [wait](const Box& /*box*/) { return std::function(wait); }});
  Manager manager = job();
  manager.save(1, {{{{"w"}}, stored(array)}}, "{}", "");
  {
    const std::atomic<bool> stop = true;
    const StopScope scope(&stop);
    EXPECT_THROW(manager.wait(), Error);
    EXPECT_THROW(save_now(manager, 2), Error);
  }
  gate.set_value();
  manager.wait();
  EXPECT_EQ(names_in("/run"), "1");
}

TEST(Tier, CopiesOfTheBestStepAreNotTheRun) {
  const auto disk = std::make_shared<MemoryStore>();
  put({disk, "/run/best_100/_CHECKPOINT_METADATA"}, "{}");
  const Tier tier({disk, "/run"});
  EXPECT_TRUE(tier.steps().empty());
  EXPECT_EQ(tier.place_of(5).path, "/run/5");
}

// Step 2 goes to both tiers and step 3 only to the local one, of which the first process's is then wiped.
void expect_resume_after_a_wipe(bool is_replicated, std::int64_t expected) {
  const auto disk = std::make_shared<MemoryStore>();
  std::array<ThreadGroup::Room, 2> rooms{ThreadGroup::Room(2), ThreadGroup::Room(2)};
  const auto job = [&](const std::function<void(Manager&, std::int64_t)>& work) {
    parallel_for(2, 2, [&](std::size_t rank) {
      ManagerOptions options = options_on(disk, fmt::format("/fast{}", rank));
      options.interval = 2;
      Manager manager({disk, "/run"}, options, std::make_shared<ThreadGroup>(rooms[0], rank),
                      std::make_shared<ThreadGroup>(rooms[1], rank));
      work(manager, static_cast<std::int64_t>(rank));
    });
  };
  job([&](Manager& manager, std::int64_t rank) {
    for (const std::int64_t step : {2, 3})
      manager.save(
          step,
          is_replicated ? state_at(step, {0, 1}, {0, static_cast<int>(rank), 2}) : state_at(step, {rank}),
          "{}", "");
    manager.wait();
  });
  disk->remove("/fast0");
  job([&](Manager& manager, std::int64_t /*rank*/) { EXPECT_EQ(resume(manager), expected); });
}

TEST(TwoProcesses, ResumeFromALocalStepOfWhichOneReplicaSurvives) { expect_resume_after_a_wipe(true, 3); }

TEST(TwoProcesses, PassOverALocalStepThatLostAShard) { expect_resume_after_a_wipe(false, 2); }

}  // namespace
}  // namespace tensorferry
