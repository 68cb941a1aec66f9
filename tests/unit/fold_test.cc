#include "match/fold.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

namespace tensorferry {
namespace {

using testing::ElementsAre;
using Names = std::vector<std::string>;

Names folded(const Names& names) {
  Names result;
  for (const Fold& fold : fold_names(names, Names(names.size()))) result.push_back(fold.name);
  return result;
}

Names layers(const std::vector<int>& numbers) {
  Names names;
  for (const int number : numbers) names.push_back(fmt::format("layers_{}/w", number));
  return names;
}

TEST(Fold, FoldsLayersAndExpertsOfALargeModel) {
  Names names{"model.norm.weight"};
  for (int layer = 60; layer >= 3; --layer) {
    for (int expert = 0; expert < 256; ++expert) {
      for (const char* part : {"up", "down"})
        names.push_back(fmt::format("model.layers.{}.experts.{}.{}", layer, expert, part));
    }
  }
  const std::vector<Fold> folds = fold_names(names, Names(names.size()));
  ASSERT_EQ(folds.size(), 3);
  EXPECT_THAT(folds[0], testing::FieldsAre("model.norm.weight", 0, 1));
  EXPECT_THAT(folds[1], testing::FieldsAre("model.layers.{3..60}.experts.{0..255}.up", 1, 58 * 256));
  EXPECT_THAT(folds[2], testing::FieldsAre("model.layers.{3..60}.experts.{0..255}.down", 2, 58 * 256));
}

TEST(Fold, KeepsNumberedModulesApart) {
  EXPECT_THAT(folded({"layers_0/wi_0", "layers_0/wi_1", "layers_1/wi_0", "layers_1/wi_1"}),
              ElementsAre("layers_{0..1}/wi_0", "layers_{0..1}/wi_1"));
  EXPECT_THAT(folded({"t08", "t09", "t10", "t11"}), ElementsAre("t{08..11}"));
}

TEST(Fold, KeepsKindsApart) {
  const std::vector<Fold> folds = fold_names(layers({0, 1, 2}), Names{"a", "b", "b"});
  EXPECT_THAT(folds, ElementsAre(testing::FieldsAre("layers_0/w", 0, 1),
                                 testing::FieldsAre("layers_{1..2}/w", 1, 2)));
}

TEST(Fold, ShowsGapsAndSteps) {
  EXPECT_THAT(folded(layers({0, 1, 2, 4})), ElementsAre("layers_{0..2,4}/w"));
  EXPECT_THAT(folded(layers({5, 11, 17, 23})), ElementsAre("layers_{5..23..6}/w"));
  EXPECT_THAT(folded(layers({0, 1, 3, 4, 6, 7, 9, 10})), ElementsAre("layers_{0..1,3..4,6..7,9..10}/w"));
  EXPECT_THAT(folded(layers({0, 1, 3, 4, 6, 7, 9, 10, 12})), ElementsAre("layers_{0..1,3..4,6..7,...,12}/w"));
}

TEST(Fold, NeverImpliesANameThatIsAbsent) {
  EXPECT_THAT(folded({"0.0", "0.1", "1.0", "1.1", "2.0"}), ElementsAre("{0..1}.{0..1}", "2.0"));
}

TEST(Fold, TakesAnyName) {
  std::string many_numbers;
  for (int i = 0; i < 100; ++i) many_numbers += "7.";
  const Names names{"", "a99999999999999999999999", many_numbers};
  EXPECT_EQ(folded(names), names);
}

}  // namespace
}  // namespace tensorferry
