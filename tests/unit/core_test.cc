#include <gtest/gtest.h>

#include <algorithm>
#include <latch>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "core/parallel.h"
#include "core/stop.h"
#include "core/text.h"

namespace tensorferry {
namespace {

TEST(NaturalOrder, IsTotalAndOrdersNumbersByValue) {
  std::vector<std::string> names{""};
  for (std::size_t i = 0; names[i].size() < 4; ++i) {
    for (const char c : {'.', '0', '1', '9', 'a'}) names.push_back(names[i] + c);
  }
  // An order in which each name is below all later ones, and below no other, is strict and transitive.
  std::ranges::stable_sort(names, natural_less);
  for (std::size_t i = 0; i < names.size(); ++i) {
    for (std::size_t j = 0; j < names.size(); ++j) {
      if (natural_less(names[i], names[j]) != (i < j)) FAIL() << names[i] << " and " << names[j];
    }
  }
  EXPECT_TRUE(natural_less("layers.9.mlp", "layers.10.attention"));
  EXPECT_TRUE(natural_less("layers.19", "layers.100"));
}

TEST(Json, KeepsPythonsNumbersApartFromText) {
  const std::string text = R"({"a":[NaN,-Infinity,-1,null,Infinity],"b":"\": NaN \\","c":NaN})";
  const nlohmann::json value = parse_json(text, "it");
  EXPECT_EQ(value["a"][1], -INFINITY);
  EXPECT_EQ(value["b"], "\": NaN \\");
  EXPECT_EQ(dump_python_json(value), text);
  EXPECT_EQ(dump_json(value["a"]), "[null,null,-1,null,null]");
  EXPECT_THROW(std::ignore = parse_json("[NaNa]", "it"), Error);
}

TEST(ParallelFor, ItsThreadsStopWithTheCaller) {
  const std::atomic<bool> stop = true;
  const StopScope scope(&stop);
  std::latch each_on_its_own_thread(3);
  parallel_for(3, 3, [&](std::size_t) {
    each_on_its_own_thread.arrive_and_wait();
    EXPECT_THROW(StopScope::throw_if_stopped(), Error);
  });
}

TEST(ForwardStop, PassesOnAStopThatTheWorkSawFirst) {
  std::atomic<bool> stop = false;
  std::atomic<bool> cancel = false;
  const StopScope scope(&stop);
  forward_stop(cancel, [] {});
  EXPECT_FALSE(cancel);
  forward_stop(cancel, [&] { stop = true; });
  EXPECT_TRUE(cancel);
}

}  // namespace
}  // namespace tensorferry
