#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <iterator>

#include "../fuzz/target.h"

namespace tensorferry::fuzz {
namespace {

// Files named good-* are seeds, and bad-* once broke a parser or come close to a limit.
TEST(FuzzCorpus, GoodInputsAreReadAndBadOnesRefused) {
  for (const auto& [name, parse] : Target::all()) {
    int good = 0;
    for (const auto& file : std::filesystem::directory_iterator(TENSORFERRY_CORPUS "/" + name)) {
      std::ifstream stream(file.path(), std::ios::binary);
      const bool is_good = file.path().filename().string().starts_with("good-");
      EXPECT_EQ(Target::run(name, {std::istreambuf_iterator<char>(stream), {}}), is_good) << file.path();
      good += is_good;
    }
    EXPECT_GT(good, 0) << name;
  }
}

}  // namespace
}  // namespace tensorferry::fuzz
