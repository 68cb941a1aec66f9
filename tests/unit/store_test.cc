// What every store must do, and what the stores in memory do to stand for a disk and a bucket.
#include <gtest/gtest.h>
#include <unistd.h>

#include "core/parallel.h"
#include "kernel/checksum.h"
#include "memory_store.h"
#include "samples.h"

namespace tensorferry {
namespace {

constexpr Store::Traits kBucket{.renames = false, .min_part_bytes = 1000};

class AnyStore : public testing::TestWithParam<std::string> {
 protected:
  void TearDown() override { store_.remove(root_.path); }

  static Location make_root() {
    if (GetParam() == "local") return locate(fmt::format("{}store-{}", testing::TempDir(), getpid()));
    return {std::make_shared<MemoryStore>(GetParam() == "bucket" ? kBucket : Store::Traits()), "/root"};
  }

  [[nodiscard]] std::string at(const std::string& name) const { return (root_ / name).path; }

  Location root_ = make_root();
  Store& store_ = *root_.store;
};
class RenamingStore : public AnyStore {};

std::string name_of_case(const testing::TestParamInfo<std::string>& info) { return info.param; }

TEST_P(AnyStore, ListsWhatWasWrittenByName) {
  put(root_ / "b", "12345");
  put(root_ / "c/d/e", "x");
  put(root_ / "a", "");
  std::string listing;
  for (const Entry& entry : root_.list())
    listing += entry.name + (entry.is_folder ? "/ " : fmt::format(":{} ", entry.size));
  EXPECT_EQ(listing, "a:0 b:5 c/ ");
  EXPECT_EQ((root_ / "c/d/e").stat().value_or(Entry()).name, "e");
}

TEST_P(AnyStore, TellsAbsenceFromFailure) {
  put(root_ / "folder/file", "x");
  for (const char* name : {"absent", "absent/below", "folder/file/below"}) {
    EXPECT_FALSE(store_.stat(at(name))) << name;
    EXPECT_FALSE(store_.open(at(name))) << name;
  }
  EXPECT_THROW(std::ignore = store_.open(at("folder")), Error);
  EXPECT_THROW(std::ignore = store_.list(at("absent")), Error);
  EXPECT_THROW(put(root_ / "folder/file/below", "x"), Error);
}

TEST_P(AnyStore, ReadsAllThatIsAskedOrThrows) {
  put(root_ / "file", "0123456789");
  std::vector<std::byte> out(4);
  (root_ / "file").open()->read(6, out);
  EXPECT_EQ(text_of(out), "6789");
  EXPECT_THROW((root_ / "file").open()->read(7, out), Error);
  EXPECT_THROW(std::ignore = (root_ / "file").read(9), Error);
}

TEST_P(AnyStore, TakesPartsInAnyOrderFromAnyThreadAndTwice) {
  // Parts straddle pages, and lie in memory as they will in the file, which allows direct writes.
  constexpr std::int64_t kPart = 300'001;
  const std::string memory = Random(1).bytes(5 * kPart + 2 * kPageBytes);
  const std::size_t skew = -reinterpret_cast<std::uintptr_t>(memory.data()) % kPageBytes;
  const std::string_view content = std::string_view(memory).substr(skew, 5 * kPart + 7);
  for (const std::int64_t size : {std::ssize(content), std::int64_t{0}}) {
    const std::unique_ptr<OutputFile> file = store_.create(at("file"), size);
    parallel_for(12, 3, [&](std::size_t turn) {
      const std::int64_t offset = turn * 5 % 6 * kPart;
      file->write(offset, bytes_of(content.substr(offset, kPart)));
    });
    file->finish();
    EXPECT_TRUE((root_ / "file").read(kGiB) == content);
  }
}

TEST_P(AnyStore, AReplacedFileHasANewVersion) {
  put(root_ / "file", "the longer one");
  const std::uint64_t version = (root_ / "file").open()->entry().version;
  EXPECT_EQ(root_.list().front().version, version);
  put(root_ / "file", "short");
  EXPECT_NE(root_.list().front().version, version);
  EXPECT_EQ((root_ / "file").read(100), "short");
}

TEST_P(AnyStore, RemovesFilesFoldersAndNothing) {
  for (const char* name : {"a/b/c", "a/d", "ab", "e"}) put(root_ / name, name);
  for (const char* name : {"a", "e", "absent"}) store_.remove(at(name));
  EXPECT_EQ(files_at(root_), (Files{{at("ab"), "ab"}}));
}

TEST_P(RenamingStore, RenamesOverFilesAndEmptyFoldersOnly) {
  for (const char* name : {"a/1", "b/2", "c", "d"}) put(root_ / name, name);
  EXPECT_THROW(store_.rename(at("a"), at("b")), Error);
  store_.remove(at("b/2"));
  store_.rename(at("a"), at("b"));
  store_.rename(at("c"), at("d"));
  EXPECT_EQ(files_at(root_), (Files{{at("b/1"), "a/1"}, {at("d"), "c"}}));
}

TEST_P(RenamingStore, ExchangesFolders) {
  for (const char* name : {"a/1", "b/2"}) put(root_ / name, name);
  EXPECT_TRUE(store_.replaceable(at("b")));
  store_.exchange(at("a"), at("b"));
  EXPECT_EQ(files_at(root_), (Files{{at("a/2"), "b/2"}, {at("b/1"), "a/1"}}));
}

TEST_P(RenamingStore, AFolderHasOneClaimAtATime) {
  std::shared_ptr<void> claim = store_.claim(at("a/b"));
  EXPECT_TRUE(claim && (root_ / "a/b").is_folder());
  EXPECT_FALSE(store_.claim(at("a/b")));
  claim.reset();
  EXPECT_TRUE(store_.claim(at("a/b")));
}

INSTANTIATE_TEST_SUITE_P(Stores, AnyStore, testing::Values("local", "disk", "bucket"), name_of_case);
INSTANTIATE_TEST_SUITE_P(Stores, RenamingStore, testing::Values("local", "disk"), name_of_case);

TEST(MemoryDisk, APowerCutDiscardsWhatWasNotSynced) {
  const auto disk = std::make_shared<MemoryStore>();
  put({disk, "/kept"}, "kept");
  put({disk, "/folder/unnamed"}, "lost");
  disk->create("/unfinished", 0)->write(0, bytes_of("lost"));
  disk->sync("/");
  disk->rename("/kept", "/renamed");
  disk->lose_power();
  EXPECT_EQ(files_at({disk, "/"}), (Files{{"/kept", "kept"}, {"/unfinished", ""}}));
}

TEST(MemoryBucket, ShowsAFileOnlyWhenItsPartsAreFinishedAndLargeEnough) {
  const auto bucket = std::make_shared<MemoryStore>(kBucket);
  const std::unique_ptr<OutputFile> file = bucket->create("/a/file", 0);
  file->write(0, bytes_of(std::string(1000, 'x')));
  file->write(1000, bytes_of("last"));
  EXPECT_FALSE(bucket->stat("/a"));
  file->finish();
  EXPECT_TRUE(bucket->stat("/a/file"));
  file->write(1004, bytes_of("after the last"));
  EXPECT_THROW(file->finish(), Error);
}

}  // namespace
}  // namespace tensorferry
