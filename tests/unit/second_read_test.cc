// Damage is what a second read confirms, and a checkpoint that goes away is not damaged.
#include <gtest/gtest.h>

#include "engine/slab_sink.h"
#include "format/any/open.h"
#include "format/checkpoint.h"
#include "outputs.h"

namespace tensorferry {
namespace {

// Its one chunk fails its checksum the first `failures` times that it is read.
class FlakySource final : public Source {
 public:
  FlakySource(std::int64_t elements, int failures)
      : Source("flaky", DType::kFloat32, one_cell({elements}), Access::kChecksummed), failures_(failures) {}

  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t /*chunk*/) const override {
    return std::make_unique<Reader>(failures_-- > 0);
  }

 private:
  class Reader final : public ChunkReader {
   public:
    explicit Reader(bool fails) : fails_(fails) {}
    // No bfloat16 has this value.
    void read(std::int64_t /*offset*/, MutableBytes out) override { std::ranges::fill(out, std::byte{0x3f}); }
    void finish() override {
      if (fails_) throw damaged("a bad answer");
    }

   private:
    bool fails_;
  };

  mutable std::atomic<int> failures_;
};

TEST(SecondRead, OneBadAnswerIsNoDamageAndCountsNoLossTwice) {
  const auto rounded = [](int failures) {
    SlabSink sink({cast(stored(std::make_shared<FlakySource>(100, failures)), DType::kBfloat16)}, 1);
    return run(sink, make_plan(sink, {}), {}).front().values;
  };
  EXPECT_EQ(rounded(0), 100);
  EXPECT_EQ(rounded(1), 100);
  EXPECT_THROW(rounded(2), Error);
}

// Returns the kind of the error, if opening fails.
std::optional<Error::Kind> outcome_of_opening(const Location& where,
                                              const std::function<Checkpoint()>& open) {
  try {
    std::ignore = open_confirmed(where, open);
    return std::nullopt;
  } catch (const Error& error) {
    return error.kind();
  }
}

TEST(SecondRead, OpeningFindsDamageOnlyIfItIsTheSameTwice) {
  const Location folder = source_of_units(1, 1);
  const auto after = [&](std::vector<std::string> problems) {
    return outcome_of_opening(folder, [&] {
      if (problems.empty()) return Checkpoint();
      const std::string problem = problems.back();
      problems.pop_back();
      throw damaged("{}", problem);
    });
  };
  EXPECT_EQ(after({"a"}), std::nullopt);
  EXPECT_EQ(after({"a", "b"}), std::nullopt);
  EXPECT_EQ(after({"a", "b", "a"}), Error::Kind::kDamaged);
  EXPECT_EQ(after({"a", "b", "c", "d", "e"}), Error::Kind::kIo);
  folder.store->remove(folder.path);
  EXPECT_EQ(after({"a", "a"}), Error::Kind::kIo);
}

TEST(SecondRead, AStepThatIsBeingRemovedWhileItIsOpenedIsRefused) {
  const Location step{std::make_shared<MemoryStore>(bucket_with_parts_of(kKiB)), "/run/1"};
  convert(source_of_units(1, 1), step, {.to = Target::kOrbax});
  const auto open_and_unmark = [&] {
    Checkpoint checkpoint = open_checkpoint(step);
    step.store->remove((step / kCommitMarker).path);
    return checkpoint;
  };
  EXPECT_EQ(outcome_of_opening(step, open_and_unmark), Error::Kind::kIo);
}

}  // namespace
}  // namespace tensorferry
