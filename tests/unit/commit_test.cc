// Conversions that are cut at every step, on a disk and in a bucket.
#include <gtest/gtest.h>

#include "fault_store.h"
#include "format/any/open.h"
#include "kernel/checksum.h"
#include "outputs.h"
#include "trees.h"
#include "view/gather.h"

namespace tensorferry {
namespace {

using Fault = FaultStore::Fault;

constexpr Store::Traits kS3 = bucket_with_parts_of(5 * kMiB);

// In a store of its own. It has MaxText's names and no config, as parsing a recipe would take most of the
// time. Each seed gives other values in files of the same sizes.
Location make_model(std::uint64_t seed, std::int64_t vocabulary = 16) {
  Tree tree = tree_of({{"params/params/token_embedder/embedding", {vocabulary, 8}},
                       {"params/params/decoder/layers/mlp/wo/kernel", {4, 2, 8}}});
  Random random(seed);
  for (Leaf& leaf : tree)
    leaf.tensor = literal(DType::kBfloat16, leaf.tensor.shape(), bytes_of(random.bytes(leaf.tensor.bytes())));

  Location folder = stored_in_memory(tree);
  put(folder / "tokenizer.json", random.bytes(10));
  return folder;
}

std::shared_ptr<MemoryStore> disk_holding(const Files& files) {
  auto disk = std::make_shared<MemoryStore>(kDisk);
  for (const auto& [path, content] : files) put({disk, path}, content);
  disk->lose_power([] { return true; });
  return disk;
}

class Commit : public testing::TestWithParam<OutputKind> {
 protected:
  static Location output_in(const std::shared_ptr<Store>& store) { return {store, GetParam().path}; }
  static bool is_file() { return GetParam().path.ends_with(".safetensors"); }

  static void write(const Location& source, const std::shared_ptr<Store>& store, bool overwrite = false) {
    convert(source, output_in(store),
            {.to = GetParam().to,
             .overwrite = overwrite,
             .orbax = GetParam().orbax,
             .resources = {.memory = 32 * kMiB, .threads = 1}});
  }

  static std::shared_ptr<MemoryStore> store_with(const Location* source,
                                                 const Store::Traits& traits = kDisk) {
    auto store = std::make_shared<MemoryStore>(traits);
    if (source != nullptr) write(*source, store);
    return store;
  }

  static std::vector<std::string> steps_of(const Location& source, const std::shared_ptr<Store>& store) {
    const auto watched = std::make_shared<FaultStore>(store);
    write(source, watched, true);
    return watched->steps();
  }

  static void cut(const Location& source, const std::shared_ptr<Store>& store, std::size_t step,
                  Fault fault) {
    const auto failing = std::make_shared<FaultStore>(store);
    failing->fail_after(step, fault);
    EXPECT_EQ(error_of([&] { write(source, failing, true); }).substr(0, 6), "cut at");
  }

  // A single file is replaced in one step, but its sidecar cannot be replaced along with it.
  static bool holds(const std::shared_ptr<Store>& store, Files wanted) {
    Files found = files_at({store, "/"});
    std::erase_if(found,
                  [](const auto& file) { return file.first.find(kUnfinishedSuffix) != std::string::npos; });
    if (is_file() && found.size() == 1) wanted.erase(GetParam().path + ".tensorferry.json");
    return timeless(found) == timeless(wanted);
  }

  // `after_cut` may take the power away.
  void cut_everywhere(const Location* before, Fault fault,
                      const std::function<void(MemoryStore&)>& after_cut) {
    const Files old_files = files_at({store_with(before), "/"});
    const Files new_files = files_at({store_with(&new_), "/"});
    const std::vector<std::string> steps = steps_of(new_, store_with(before));
    for (std::size_t step = 0; step < steps.size() && !HasFailure(); ++step) {
      SCOPED_TRACE(fmt::format("{} at step {}: {}", before ? "replacing" : "fresh", step, steps[step]));
      const std::shared_ptr<MemoryStore> disk = disk_holding(old_files);
      cut(new_, disk, step, fault);
      after_cut(*disk);
      EXPECT_TRUE(holds(disk, old_files) || holds(disk, new_files));
      if (output_in(disk).stat()) {
        EXPECT_TRUE(values_at(output_in(disk)) == values_at(holds(disk, new_files) ? new_ : old_));
      }
      if (fault == Fault::kError && !output_in(disk).stat()) {
        EXPECT_TRUE(files_at({disk, "/"}).empty());
      }

      write(new_, disk, output_in(disk).stat().has_value());
      EXPECT_TRUE(timeless(files_at({disk, "/"})) == timeless(new_files))
          << "running it again leaves something else";
      disk->lose_power();
      EXPECT_TRUE(holds(disk, new_files)) << "an acknowledged conversion is lost";
    }
  }

  void cut_everywhere(Fault fault, const std::function<void(MemoryStore&)>& after_cut) {
    cut_everywhere(nullptr, fault, after_cut);
    cut_everywhere(&old_, fault, after_cut);
  }

  const Location old_ = make_model(1);
  const Location new_ = make_model(2);
};

TEST_P(Commit, AFullDiskLeavesTheOldOutputOrTheNew) {
  cut_everywhere(Fault::kError, [](MemoryStore&) {});
}

TEST_P(Commit, AKillLeavesTheOldOutputOrTheNew) {
  cut_everywhere(Fault::kKill, [](MemoryStore&) {});
}

TEST_P(Commit, APowerCutLeavesTheOldOutputOrTheNew) {
  cut_everywhere(Fault::kKill, [](MemoryStore& disk) { disk.lose_power(); });
}

TEST_P(Commit, APowerCutThatKeepsSomeNamesLeavesTheOldOutputOrTheNew) {
  Random random(3);
  cut_everywhere(Fault::kKill,
                 [&](MemoryStore& disk) { disk.lose_power([&] { return !random.one_in(3); }); });
}

TEST_P(Commit, AnAcknowledgedConversionSurvivesWithEveryFile) {
  for (const Location* before : {&old_, static_cast<const Location*>(nullptr)}) {
    const std::shared_ptr<MemoryStore> disk = store_with(before);
    write(new_, disk, true);
    const Files written = files_at({disk, "/"});
    disk->lose_power();
    for (const auto& [path, content] : written) EXPECT_EQ((Location{disk, path}.read(kMiB)), content) << path;
  }
}

TEST_P(Commit, WhatAKillLeftIsNeverTakenForASource) {
  const std::vector<std::string> steps = steps_of(new_, store_with(nullptr));
  const auto rename = std::ranges::find(steps, "rename " + GetParam().path);
  const std::shared_ptr<MemoryStore> disk = store_with(nullptr);
  cut(new_, disk, rename - steps.begin(), Fault::kKill);
  const Location left{disk, GetParam().path + std::string(kUnfinishedSuffix)};
  const std::string error = error_of([&] { std::ignore = open_checkpoint(left); });
  EXPECT_NE(error.find("is unfinished"), std::string::npos) << error;
}

TEST_P(Commit, ABucketGetsEveryValue) {
  // 11 MB: several parts, and slabs that are each too small to be one.
  const Location large = make_model(4, 700'001);
  const auto values = values_at(output_in(store_with(&large, kS3)));
  EXPECT_TRUE(values == values_at(large));
}

TEST_P(Commit, ACutConversionInABucketOpensWholeOrNotAtAllAndCanBeRunAgain) {
  const Files new_files = files_at({store_with(&new_, kS3), "/"});
  const auto old_values = values_at(output_in(store_with(&old_)));
  const auto new_values = values_at(output_in(store_with(&new_)));
  for (const Location* before : {static_cast<const Location*>(nullptr), &old_}) {
    const std::vector<std::string> steps = steps_of(new_, store_with(before, kS3));
    for (std::size_t step = 0; step < steps.size() && !HasFailure(); ++step) {
      SCOPED_TRACE(fmt::format("{} at step {}: {}", before ? "replacing" : "fresh", step, steps[step]));
      const std::shared_ptr<MemoryStore> bucket = store_with(before, kS3);
      cut(new_, bucket, step, Fault::kKill);
      const auto opens = [&] {
        return error_of([&] { std::ignore = open_checkpoint(output_in(bucket)); }) == "(no error)";
      };
      for (const bool is_settled : {false, true}) {
        if (is_settled)
          settle({output_in(bucket), is_file() ? Destination::Kind::kFile : Destination::Kind::kFolder});
        EXPECT_TRUE(opens() || !is_settled || before == nullptr)
            << "the old output and the new one are both lost";
        if (!opens()) continue;
        const auto values = values_at(output_in(bucket));
        EXPECT_TRUE(values == new_values || (before != nullptr && values == old_values));
      }
      write(new_, bucket, opens());
      EXPECT_TRUE(timeless(files_at({bucket, "/"})) == timeless(new_files));
    }
  }
}

TEST_P(Commit, AConversionThatFailsInABucketLeavesNothing) {
  const std::vector<std::string> steps = steps_of(new_, store_with(nullptr, kS3));
  for (std::size_t step = 0; step < steps.size(); ++step) {
    if (!steps[step].starts_with("finish")) continue;
    const std::shared_ptr<MemoryStore> bucket = store_with(nullptr, kS3);
    cut(new_, bucket, step, Fault::kError);
    EXPECT_TRUE(files_at({bucket, "/"}).empty()) << steps[step];
  }
}

TEST(CommitInABucket, TheLaterOfTwoWritersTakesOver) {
  const Location folder{std::make_shared<MemoryStore>(kS3), "/out"};
  Staging first({folder});
  first.put("file", "first");
  Staging second({folder});
  second.put("file", "second");
  second.commit();
  const std::string error = error_of([&] { first.commit(); });
  EXPECT_NE(error.find("another process is writing /out"), std::string::npos) << error;
  EXPECT_EQ((folder / "file").read(kKiB), "second");
  EXPECT_EQ(flag_in(folder), Flagged::kNo);
}

// The root of a store is like a mount point: the output is moved into it entry by entry.
TEST(CommitIntoAMountPoint, WhatACutLeftIsWholeOrClearedByTheNextAttempt) {
  const Location source = make_model(1);
  const auto write = [&](const std::shared_ptr<Store>& store) {
    convert(source, {store, "/"},
            {.to = Target::kSafetensors, .resources = {.memory = 32 * kMiB, .threads = 1}});
  };
  const auto watched = std::make_shared<FaultStore>(disk_holding({}));
  write(watched);
  const Files whole = files_at({watched, "/"});
  for (const Fault fault : {Fault::kKill, Fault::kError}) {
    for (std::size_t step = 0; step < watched->steps().size(); ++step) {
      SCOPED_TRACE(watched->steps()[step]);
      const std::shared_ptr<MemoryStore> disk = disk_holding({});
      const auto failing = std::make_shared<FaultStore>(disk);
      failing->fail_after(step, fault);
      EXPECT_EQ(error_of([&] { write(failing); }).substr(0, 6), "cut at");
      if (!is_flagged({disk, "/"}) && std::ranges::includes(files_at({disk, "/"}), whole)) continue;
      write(disk);
      EXPECT_TRUE(files_at({disk, "/"}) == whole);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    Outputs, Commit,
    testing::Values(OutputKind{"MaxText", Target::kMaxText},
                    OutputKind{"Ocdbt", Target::kOrbax, {.compression = Compression::kZstd}},
                    OutputKind{"Files", Target::kOrbax, {.zarr = 2, .ocdbt = false}},
                    OutputKind{"Folder", Target::kSafetensors},
                    OutputKind{"OneFile", Target::kSafetensors, {}, "/runs/today/out.safetensors"}),
    testing::PrintToStringParamName());

}  // namespace
}  // namespace tensorferry
