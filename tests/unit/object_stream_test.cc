// Orbax output that is streamed into the large objects of a bucket.
#include <gtest/gtest.h>

#include "fault_store.h"
#include "format/any/open.h"
#include "format/orbax/writer.h"
#include "outputs.h"
#include "trees.h"
#include "view/gather.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kLargeFile = 512 * kKiB;

constexpr Store::Traits streaming_bucket(int concurrency) {
  return {.renames = false,
          .min_part_bytes = 40 * kKiB,
          .concurrency = concurrency,
          .large_file_bytes = kLargeFile};
}

std::vector<Entry> data_objects_at(const Location& place) {
  std::vector<Entry> files = (place / "d").list_files();
  std::erase_if(files, [](const Entry& file) { return file.name.ends_with("-index"); });
  return files;
}

TEST(ObjectStream, KeepsEveryUnitWhateverItsMemoryAndTheMixOfFolders) {
  Random random(1);
  for (int round = 0; round < 60; ++round) {
    SCOPED_TRACE(round);
    Store::Traits traits = streaming_bucket(round % 2 == 0 ? 1 : 4);
    traits.needs_equal_parts = round % 5 == 0;
    const Location place{std::make_shared<MemoryStore>(traits), "/out"};
    std::vector<std::string> units(random.between(1, 80));
    std::int64_t payload = 0;
    for (std::string& unit : units) {
      unit.resize(random.between(1, 100 * kKiB));
      for (std::size_t i = 0; i < unit.size(); i += 97) unit[i] = static_cast<char>(random.between(0, 255));
      payload += 100 * kKiB;
    }
    std::vector<std::byte> memory(traits.min_part_bytes * random.between(1, 20));
    std::deque<StreamedObject> objects;
    std::vector<ObjectStream::Placed> places;
    places.reserve(units.size());
    Staging staging({place});
    staging.announce({});
    const auto new_object = [&](std::size_t folder) -> StreamedObject& {
      objects.emplace_back().name =
          fmt::format("{}/{}", folder, staging.unique_name(std::to_string(objects.size() + 1000 * folder)));
      return objects.back();
    };
    ObjectStream stream(staging, {traits, memory, payload, false, new_object});
    const int folders = 1 + round % 3;
    for (const std::string& unit : units)
      places.push_back(stream.append(random.between(0, folders - 1), bytes_of(unit), 100 * kKiB));
    stream.finish();
    for (std::size_t i = 0; i < units.size(); ++i) {
      const StreamedObject& object = *places[i].object;
      const std::string content = (place / object.name).read(kGiB);
      ASSERT_TRUE(object.is_finished);
      ASSERT_EQ(std::ssize(content), object.size);
      ASSERT_TRUE(content.substr(places[i].offset, units[i].size()) == units[i]);
    }
    for (std::size_t i = 0; folders == 1 && i + 1 < objects.size(); ++i)
      EXPECT_GE(objects[i].size, kLargeFile);
  }
}

TEST(ObjectStream, AConversionThatIsCutAnywhereResumesAndLeavesNoUnusedObject) {
  const Location source = source_of_units(40, 1);
  const auto wanted = values_at(source);
  const ConvertOptions options{.to = Target::kOrbax,
                               .overwrite = true,
                               .resume = true,
                               .orbax = {Compression::kPlanes},
                               .resources = {.memory = 32 * kMiB, .threads = 1}};
  int resumed = 0;
  for (std::size_t step = 0; !HasFailure(); ++step) {
    SCOPED_TRACE(step);
    const Location place{std::make_shared<MemoryStore>(streaming_bucket(step % 2 == 0 ? 1 : 4)), "/out"};
    const auto failing = std::make_shared<FaultStore>(place.store);
    failing->fail_after(step, FaultStore::Fault::kKill);
    const auto write = [&](const Location& to) {
      return convert(source, to, options, nullptr, kAfterEachUnit);
    };
    if (error_of([&] { write({failing, place.path}); }) == "(no error)") break;
    const auto is_resumed = [](const std::string& note) {
      return note.starts_with("resumed") && !note.starts_with("resumed with 0 ");
    };
    resumed += std::ranges::any_of(write(place).notes, is_resumed) ? 1 : 0;
    EXPECT_TRUE(values_at(place) == wanted);
    const Sidecar sidecar = read_sidecar(place / kSidecarFile);
    for (const Entry& object : data_objects_at(place)) EXPECT_NE(sidecar.find("d/" + object.name), nullptr);
  }
  EXPECT_GT(resumed, 0);
}

}  // namespace
}  // namespace tensorferry
