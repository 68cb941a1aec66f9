// What every store must do, and what the stores in memory do to stand for a disk and a bucket.
#include <gtest/gtest.h>
#include <unistd.h>

#include "core/parallel.h"
#include "kernel/checksum.h"
#include "memory_store.h"
#include "samples.h"
#include "store/any/locate.h"
#include "trees.h"

namespace tensorferry {
namespace {

constexpr Store::Traits kSmallBucket{.renames = false, .min_part_bytes = 1000};

// The pytest suite starts servers and names them here. A store that can only be read is given as FOLDER=URL,
// and shows what is written to that folder.
std::vector<std::string> stores() {
  const char* urls = std::getenv("TENSORFERRY_TEST_STORES");
  return urls != nullptr ? split(urls, ' ') : std::vector<std::string>{"local", "disk", "bucket"};
}

std::vector<std::string> writable_stores() {
  std::vector<std::string> all = stores();
  std::erase_if(all, [](const std::string& store) { return store.find('=') != std::string::npos; });
  return all;
}

class AnyStore : public testing::TestWithParam<std::string> {
 protected:
  void TearDown() override { store_.remove(root_.path); }

  static Location make_root() {
    if (GetParam() == "local") return locate(fmt::format("{}store-{}", testing::TempDir(), getpid()));
    if (GetParam().find("://") != std::string::npos) return locate(split(GetParam(), '=').front()) / "root";
    return {std::make_shared<MemoryStore>(GetParam() == "bucket" ? kSmallBucket : Store::Traits()), "/root"};
  }

  // The root, for reading it as it is now.
  [[nodiscard]] Location seen() const {
    const std::vector<std::string> ends = split(GetParam(), '=');
    return ends.size() > 1 ? locate(ends.back()) / "root" : root_;
  }

  [[nodiscard]] std::string at(const std::string& name) const { return (root_ / name).path; }

  Location root_ = make_root();
  Store& store_ = *root_.store;
};
class WritableStore : public AnyStore {
 protected:
  const std::int64_t part_ = std::max<std::int64_t>(store_.traits().min_part_bytes + 1, 300'001);
};
class RenamingStore : public AnyStore {};

std::string name_of_case(const testing::TestParamInfo<std::string>& info) {
  return split(split(info.param, '=').back(), ':').front();
}

std::string listing_of(const Location& folder) {
  std::string listing;
  for (const Entry& entry : folder.list())
    listing += entry.name + (entry.is_folder ? "/ " : fmt::format(":{} ", entry.size));
  return listing;
}

std::string read_from(const InputFile& file, std::int64_t offset, std::int64_t length) {
  std::string text(length, ' ');
  file.read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

TEST_P(AnyStore, ListsWhatWasWrittenByName) {
  put(root_ / "b", "12345");
  put(root_ / "c/d/e", "x");
  put(root_ / "c.d", "yz");
  put(root_ / "a", "");
  for (const Location& root : {seen(), seen().snapshot(true)}) {
    EXPECT_EQ(listing_of(root), "a:0 b:5 c/ c.d:2 ");
    EXPECT_EQ((root / "c/d/e").stat().value_or(Entry()).name, "e");
    EXPECT_TRUE((root / "c").is_folder() && (root / "a").is_file());
    EXPECT_EQ((root / "c/d").parent().path, (root / "c").path);
    EXPECT_EQ((root / "c/absent/below").nearest_existing().path, (root / "c").path);
    EXPECT_EQ((root / "a").read(0), "");
  }
}

TEST_P(AnyStore, KeepsNamesAsTheyAre) {
  for (const std::string name : {"a b+c", "50%25?x=1&y#z", "<'\">", "größe/模型"}) {
    put(root_ / name, name);
    EXPECT_EQ(files_at(seen()).at((seen() / name).path), name);
  }
}

TEST_P(AnyStore, TellsAbsenceFromFailure) {
  put(root_ / "folder/file", "x");
  for (const Location& root : {seen(), seen().snapshot(true)}) {
    for (const char* name : {"absent", "absent/below", "fold", "folder/file/below"}) {
      EXPECT_FALSE((root / name).stat()) << name;
      EXPECT_FALSE(root.store->open((root / name).path)) << name;
    }
    EXPECT_THROW(std::ignore = (root / "folder").open(), Error);
    EXPECT_THROW(std::ignore = (root / "absent").list(), Error);
  }
}

TEST_P(AnyStore, ReadsAllThatIsAskedOrThrows) {
  put(root_ / "file", "0123456789");
  const Location file = seen() / "file";
  EXPECT_EQ(read_from(*file.open(), 6, 4), "6789");
  EXPECT_THROW(read_from(*file.open(), 7, 4), Error);
  EXPECT_THROW(std::ignore = file.read(9), Error);
}

TEST_P(AnyStore, AStreamGivesTheSameBytesWhateverItWasTold) {
  const std::string content = Random(2).bytes(3 * kMiB);
  put(root_ / "file.safetensors", content);
  const std::unique_ptr<InputFile> file = (seen() / "file.safetensors").open();
  const std::unique_ptr<InputFile> stream = file->stream(10, 2 * kMiB);
  // On and on, over a short gap and a long one, past the end that was told, and back.
  for (const std::int64_t offset : {10, 200'010, 450'000, 1'800'000, 2'000'000, 2'900'000, 0}) {
    EXPECT_TRUE(read_from(stream ? *stream : *file, offset, 200'000) == content.substr(offset, 200'000))
        << offset;
  }
}

TEST_P(AnyStore, AReplacedFileHasANewVersionAndIsNeverReadForTheOld) {
  put(root_ / "file", "the old one");
  const Location before = seen();
  const Entry old = before.list().front();
  EXPECT_EQ((before / "file").open()->entry().version, old.version);
  // A disk's clock may not have moved since, so there the size changes too.
  const std::string content = before.store->traits().is_remote ? "the new one" : "the newer one";
  put(root_ / "file", content);
  EXPECT_NE(seen().list().front().version, old.version);
  EXPECT_EQ((seen() / "file").read(100), content);
  std::string text = "the old one";
  const std::string error = error_of(
      [&] { text = read_from(*before.store->open_unchanged((before / "file").path, old), 0, old.size); });
  EXPECT_EQ(text, "the old one");
  EXPECT_TRUE(error == "(no error)" || error.find("changed while") != std::string::npos) << error;
}

TEST_P(WritableStore, TakesPartsInAnyOrderFromAnyThreadAndTwice) {
  // Parts straddle pages, and lie in memory as they will in the file, which allows direct writes.
  const std::string memory = Random(1).bytes(2 * part_ + 2 * kPageBytes);
  const std::size_t skew = -reinterpret_cast<std::uintptr_t>(memory.data()) % kPageBytes;
  const std::string_view content = std::string_view(memory).substr(skew, 2 * part_ + 7);
  for (const std::int64_t size : {std::ssize(content), std::int64_t{0}}) {
    const std::unique_ptr<OutputFile> file = store_.create(at("file"), size);
    for (int round = 0; round < 2; ++round) {
      parallel_for(3, 3, [&](std::size_t turn) {
        const std::int64_t offset = (2 - turn) * part_;
        file->write(offset, bytes_of(content.substr(offset, part_)));
      });
    }
    file->finish();
    EXPECT_TRUE(files_at(root_) == (Files{{at("file"), std::string(content)}}));
  }
}

TEST_P(WritableStore, FinishesAFileFromThePartsThatOthersFlushed) {
  const std::string content = Random(3).bytes(part_ + 5);
  const std::int64_t size = std::ssize(content);
  // What a killed attempt left must not get into it.
  const std::unique_ptr<OutputFile> stale = store_.create(at("file"), 3 * part_);
  stale->write(2 * part_, bytes_of("stale"));
  stale->flush();
  store_.create(at("file"), size)->flush();
  for (const std::int64_t offset : {part_, std::int64_t{0}}) {
    const std::unique_ptr<OutputFile> guest = store_.join(at("file"), size);
    guest->write(offset, bytes_of(std::string_view(content).substr(offset, part_)));
    guest->flush();
  }
  for (int round = 0; round < 2; ++round) store_.join(at("file"), size)->finish();
  EXPECT_TRUE(files_at(root_) == (Files{{at("file"), content}}));
}

TEST_P(WritableStore, RemovesFilesFoldersAndNothing) {
  for (const char* name : {"a/b/c", "a/d", "ab", "e"}) put(root_ / name, name);
  for (const char* name : {"a", "e", "absent"}) store_.remove(at(name));
  EXPECT_EQ(files_at(root_), (Files{{at("ab"), "ab"}}));
}

TEST_P(WritableStore, SwapsAFileOnlyFromTheExpectedContent) {
  const std::string flag = at("a/flag");
  EXPECT_FALSE(store_.compare_and_swap(flag, "one", "two"));
  EXPECT_TRUE(store_.compare_and_swap(flag, std::nullopt, "one"));
  EXPECT_FALSE(store_.compare_and_swap(flag, std::nullopt, "two"));
  EXPECT_FALSE(store_.compare_and_swap(flag, "two", "three"));
  EXPECT_TRUE(store_.compare_and_swap(flag, "one", "2"));
  EXPECT_FALSE(store_.compare_and_swap(flag, "one", std::nullopt));
  EXPECT_EQ(files_at(root_), (Files{{flag, "2"}}));
  EXPECT_TRUE(store_.compare_and_swap(flag, "2", std::nullopt));
  EXPECT_TRUE(files_at(root_).empty());
}

TEST_P(WritableStore, OneOfManySwapsFromTheSameContentSucceeds) {
  ASSERT_TRUE(store_.compare_and_swap(at("flag"), std::nullopt, "first"));
  std::atomic<int> winners = 0;
  parallel_for(8, 8, [&](std::size_t i) {
    winners += store_.compare_and_swap(at("flag"), "first", std::to_string(i)) ? 1 : 0;
  });
  EXPECT_EQ(winners, 1);
}

TEST_P(WritableStore, MovesAFileOverAnotherOnlyWithApproval) {
  for (const char* name : {"a/b c", "d", "longer"}) put(root_ / name, name);
  const Approval refuse = [](const std::optional<Entry>& /*found*/) { throw invalid("refused"); };
  EXPECT_TRUE(store_.move_file(at("a/b c"), at("x/y/z"), refuse));
  EXPECT_FALSE(store_.move_file(at("a/b c"), at("other"), refuse));
  EXPECT_THROW(store_.move_file(at("d"), at("longer"), refuse), Error);
  EXPECT_EQ(files_at(root_), (Files{{at("d"), "d"}, {at("longer"), "longer"}, {at("x/y/z"), "a/b c"}}));
  std::int64_t replaced = 0;
  EXPECT_TRUE(store_.move_file(at("d"), at("longer"), [&](const auto& found) { replaced = found->size; }));
  EXPECT_EQ(replaced, 6);
  EXPECT_EQ(files_at(root_), (Files{{at("longer"), "d"}, {at("x/y/z"), "a/b c"}}));
}

TEST_P(WritableStore, RemovesOnlyTheFilesThatAreStillAsTheyWereListed) {
  for (const char* name : {"a/b/c", "a/d", "e"}) put(root_ / name, name);
  const std::vector<Entry> listed = root_.list_files();
  ASSERT_EQ(listed.size(), 3);
  EXPECT_EQ(listed.front().name, "a/b/c");
  put(root_ / "a/d", "written again");
  put(root_ / "a/new", "new");
  store_.remove_files(root_.path, listed);
  store_.remove_empty(root_.path);
  EXPECT_EQ(files_at(root_), (Files{{at("a/d"), "written again"}, {at("a/new"), "new"}}));
  EXPECT_FALSE((root_ / "a/b").stat());
}

TEST_P(RenamingStore, AFileHoldsNoOthers) {
  put(root_ / "file", "x");
  EXPECT_THROW(put(root_ / "file/below", "x"), Error);
}

TEST_P(RenamingStore, RenamesOverEmptyFoldersOnly) {
  for (const char* name : {"a/1", "b/2", "c", "d"}) put(root_ / name, name);
  EXPECT_EQ(store_.rename(at("a"), at("b")), Renamed::kTaken);
  EXPECT_EQ(store_.rename(at("a"), at("c")), Renamed::kTaken);
  EXPECT_EQ(store_.rename(at("c"), at("d")), Renamed::kTaken);
  EXPECT_EQ(store_.rename(at("c"), at("absent/c")), Renamed::kAbsent);
  store_.remove(at("b/2"));
  EXPECT_EQ(store_.rename(at("a"), at("b")), Renamed::kDone);
  EXPECT_EQ(store_.rename(at("c"), at("e")), Renamed::kDone);
  EXPECT_EQ(files_at(root_), (Files{{at("b/1"), "a/1"}, {at("d"), "d"}, {at("e"), "c"}}));
}

TEST_P(RenamingStore, ExchangesFolders) {
  for (const char* name : {"a/1", "b/2"}) put(root_ / name, name);
  EXPECT_TRUE(store_.replaceable(at("b")));
  EXPECT_EQ(store_.exchange(at("a"), at("b")), Renamed::kDone);
  EXPECT_EQ(files_at(root_), (Files{{at("a/2"), "b/2"}, {at("b/1"), "a/1"}}));
}

TEST_P(RenamingStore, AFileHasOneLockAtATime) {
  EXPECT_FALSE(store_.lock(at("a/b")));
  put(root_ / "a/b", "");
  std::shared_ptr<void> lock = store_.lock(at("a/b"));
  EXPECT_TRUE(lock);
  EXPECT_FALSE(store_.lock(at("a/b")));
  lock.reset();
  EXPECT_TRUE(store_.lock(at("a/b")));
}

INSTANTIATE_TEST_SUITE_P(Stores, AnyStore, testing::ValuesIn(stores()), name_of_case);
INSTANTIATE_TEST_SUITE_P(Stores, WritableStore, testing::ValuesIn(writable_stores()), name_of_case);
INSTANTIATE_TEST_SUITE_P(Stores, RenamingStore, testing::Values("local", "disk"), name_of_case);

TEST(MemoryDisk, APowerCutDiscardsWhatWasNotSynced) {
  const auto disk = std::make_shared<MemoryStore>();
  put({disk, "/kept"}, "kept");
  put({disk, "/folder/unnamed"}, "lost");
  disk->create("/unfinished", 0)->write(0, bytes_of("lost"));
  disk->sync("/");
  ASSERT_EQ(disk->rename("/kept", "/renamed"), Renamed::kDone);
  disk->lose_power();
  EXPECT_EQ(files_at({disk, "/"}), (Files{{"/kept", "kept"}, {"/unfinished", ""}}));
}

TEST(MemoryBucket, ShowsAFileOnlyWhenItsPartsAreFinishedAndLargeEnough) {
  const auto bucket = std::make_shared<MemoryStore>(kSmallBucket);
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
