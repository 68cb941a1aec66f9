// The conditional requests of a bucket, against the servers that the pytest suite starts and names in
// TENSORFERRY_TEST_STORES. A proxy before them may fail any request, or lose its answer.
#include "store/remote/bucket.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "core/error.h"
#include "core/parallel.h"
#include "kernel/checksum.h"
#include "memory_store.h"
#include "store/any/locate.h"
#include "trees.h"

namespace tensorferry::remote {
namespace {

std::vector<std::string> bucket_urls() {
  const char* given = std::getenv("TENSORFERRY_TEST_STORES");
  std::vector<std::string> urls = split(given != nullptr ? given : "", ' ');
  std::erase_if(urls,
                [](const std::string& url) { return !url.starts_with("s3:") && !url.starts_with("gs:"); });
  return urls;
}

void refuse(const std::optional<Entry>& found) {
  throw invalid("refused {}", found ? "a file" : "an upload");
}
void allow(const std::optional<Entry>& /*found*/) {}

class RealBucket : public testing::TestWithParam<std::string> {
 protected:
  void TearDown() override {
    store_.drop_uploads(file_.path);
    store_.remove_files(root_.path, root_.list_files());
  }

  [[nodiscard]] std::shared_ptr<Bucket> bucket() const {
    return (GetParam().starts_with("s3:") ? s3_bucket : gcs_bucket)(GetParam().substr(5));
  }

  [[nodiscard]] std::string names() const {
    std::string text;
    for (const Entry& file : root_.list_files()) text += file.name + " ";
    return text;
  }

  // A flush makes an upload of it, however short it is.
  [[nodiscard]] std::unique_ptr<OutputFile> begin(const std::string& content, bool in_parts,
                                                  const Approval& approve) {
    std::unique_ptr<OutputFile> file = store_.create_if(file_.path, std::ssize(content), false, approve);
    if (in_parts) file->flush();
    file->write(0, bytes_of(content));
    return file;
  }

  Location root_ = locate(GetParam()) / "conditions";
  Location file_ = root_ / "file";
  Store& store_ = *root_.store;
};

TEST_P(RealBucket, ListsFilesAtAnyDepthWithTheirTags) {
  EXPECT_EQ(names(), "");
  for (const char* name : {"a/b/c", "a.b", "a-b/c", "z"}) put(root_ / name, name);
  EXPECT_EQ(names(), "a-b/c a.b a/b/c z ");
  for (const Location& root : {root_, root_.snapshot(true)}) {
    const std::vector<Entry> files = (root / "a").list_files();
    ASSERT_EQ(files.size(), 1U);
    EXPECT_EQ(files[0].name, "b/c");
    EXPECT_NE(files[0].tag, "");
    EXPECT_EQ((root / "a/b/c").stat().value_or(Entry()).tag, files[0].tag);
    EXPECT_EQ((root / "a/b").list().front().tag, files[0].tag);
  }
}

TEST_P(RealBucket, ReplacesOnlyTheVersionThatWasApproved) {
  for (const bool in_parts : {false, true}) {
    begin("first", in_parts, in_parts ? allow : refuse)->finish();
    const auto refuse_files = [](const std::optional<Entry>& found) { found ? refuse(found) : void(); };
    EXPECT_EQ(error_of([&] { begin("other", in_parts, refuse_files)->finish(); }), "refused a file");
    EXPECT_EQ(file_.read(100), "first");
    EXPECT_TRUE(bucket()->uploads("conditions/file", true).empty());
    std::vector<std::int64_t> approved;
    begin("last", in_parts, [&](const std::optional<Entry>& found) {
      if (found) approved.push_back(found->size);
      if (found && approved.size() == 1) put(file_, "meanwhile");
    })->finish();
    EXPECT_EQ(approved, (std::vector<std::int64_t>{5, 9}));
    EXPECT_EQ(file_.read(100), "last");
    EXPECT_EQ(names(), "file ");
    store_.remove_files(root_.path, root_.list_files());
  }
}

TEST_P(RealBucket, TakesItsOwnWriteForNoConflict) {
  for (int round = 0; round < 8; ++round) {
    begin(round < 2 ? "" : std::to_string(round), round % 2 == 1, [](const std::optional<Entry>& found) {
      EXPECT_FALSE(found);
    })->finish();
    EXPECT_TRUE(store_.move_file(file_.path, (root_ / "moved").path, refuse));
    store_.remove_files(root_.path, root_.list_files());
  }
}

TEST_P(RealBucket, ALateWriterLeavesTheFirstUploadAlone) {
  begin("first", true, allow)->flush();
  EXPECT_EQ(error_of([&] { std::ignore = begin("other", true, refuse); }), "refused an upload");
  EXPECT_EQ(error_of([&] { std::ignore = store_.create_if(file_.path, 5, true, refuse); }),
            "refused an upload");
  std::ignore = bucket()->start_upload("conditions/file");
  store_.create_if(file_.path, 5, true, allow)->finish();
  EXPECT_EQ(file_.read(100), "first");
}

TEST_P(RealBucket, SwapsOnlyTheContentThatIsExpected) {
  const auto swap = [&](const std::optional<std::string>& expected,
                        const std::optional<std::string>& wanted) {
    return store_.compare_and_swap(file_.path, expected, wanted);
  };
  EXPECT_FALSE(swap("a", "b"));
  EXPECT_TRUE(swap({}, {}));
  EXPECT_TRUE(swap({}, "a"));
  EXPECT_FALSE(swap({}, "b"));
  EXPECT_FALSE(swap("b", {}));
  EXPECT_TRUE(swap("a", ""));
  EXPECT_TRUE(swap("", {}));
  EXPECT_EQ(names(), "");
  std::optional<std::string> held;
  for (int round = 0; round < 2; ++round) {
    std::atomic<int> winners = 0;
    parallel_for(6, 6, [&](std::size_t i) { winners += swap(held, fmt::format("{}-{}", round, i)) ? 1 : 0; });
    EXPECT_EQ(winners, 1);
    held = file_.read(100);
  }
}

TEST_P(RealBucket, MovesAFileOverNothingThatIsNotApproved) {
  const Location other = root_ / "a b/c";
  EXPECT_FALSE(store_.move_file(file_.path, other.path, refuse));
  put(file_, "new");
  put(other, "old");
  EXPECT_EQ(error_of([&] { store_.move_file(file_.path, other.path, refuse); }), "refused a file");
  EXPECT_EQ(files_at(root_), (Files{{other.path, "old"}, {file_.path, "new"}}));
  EXPECT_TRUE(store_.move_file(file_.path, other.path, allow));
  EXPECT_EQ(files_at(root_), (Files{{other.path, "new"}}));
}

TEST_P(RealBucket, MovesAFileOfSeveralParts) {
  std::string content(65 * kMiB, 'x');
  for (std::size_t i = 0; i < content.size(); i += kMiB - 1) content[i] = static_cast<char>(i);
  if (GetParam().starts_with("gs:")) content.resize(kMiB);  // which copies in no parts
  put(file_, content);
  EXPECT_TRUE(store_.move_file(file_.path, (root_ / "moved").path, refuse));
  EXPECT_TRUE((root_ / "moved").read(kGiB) == content);
}

TEST_P(RealBucket, RemovesOnlyWhatIsStillAsItWasListed) {
  for (const char* name : {"a/gone", "a/replaced", "same"}) put(root_ / name, "old");
  const std::vector<Entry> listed = root_.list_files();
  store_.remove_files(root_.path, std::span(listed).first(1));
  put(root_ / "a/replaced", "new");
  store_.remove_files(root_.path, listed);
  EXPECT_EQ(names(), "a/replaced ");
}

TEST_P(RealBucket, RemovesThePlaceholdersOfEmptyFolders) {
  const std::shared_ptr<Bucket> raw = bucket();
  for (const char* key : {"conditions/a/", "conditions/a/b/", "conditions/c/"}) raw->put(key, {});
  put(root_ / "c/file", "x");
  EXPECT_EQ(names(), "c/file ");
  store_.remove_empty(root_.path);
  EXPECT_FALSE((root_ / "a").stat());
  store_.remove_files(root_.path, root_.list_files());
  EXPECT_TRUE((root_ / "c").stat());
  store_.remove_empty(root_.path);
  EXPECT_FALSE(root_.stat());
}

TEST_P(RealBucket, ServesAChildThatIsForkedAmongRequests) {
  std::vector<std::jthread> busy;
  busy.reserve(4);
  for (int i = 0; i < 4; ++i) {
    busy.emplace_back([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) std::ignore = file_.stat();
    });
  }
  for (int round = 0; round < 20; ++round) {
    const pid_t child = ::fork();
    if (child == 0) {
      ::alarm(120);
      ::_exit((locate(GetParam()) / "absent").stat() ? 1 : 0);
    }
    int status = -1;
    ::waitpid(child, &status, 0);
    ASSERT_EQ(status, 0);
  }
}

INSTANTIATE_TEST_SUITE_P(Stores, RealBucket, testing::ValuesIn(bucket_urls()),
                         [](const auto& named) { return named.param.substr(0, 2); });
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(RealBucket);

}  // namespace
}  // namespace tensorferry::remote
