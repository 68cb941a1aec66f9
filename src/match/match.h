// The one matcher: a tree against the tree that is expected, and one diagnosis of how they differ.
#pragma once
#include <string>
#include <vector>

#include "core/tree.h"

namespace tensorferry {

// Pairs leaves by path. It holds indices into the two trees, and looks at shapes but not at dtypes.
struct Match {
  struct Pair {
    std::size_t found;
    std::size_t expected;
  };

  std::vector<Pair> matched;
  std::vector<Pair> misshapen;
  std::vector<std::size_t> missing;  // in the expected tree
  std::vector<std::size_t> surplus;  // in the found tree

  // Zero matches is never success.
  [[nodiscard]] bool ok() const {
    return !matched.empty() && misshapen.empty() && missing.empty() && surplus.empty();
  }
};

// Gives a path the form that it shares with its other spellings.
using Spelling = Path (*)(const Path&);

// Pairs the leaves that have the same path. Then, for each of `spellings` in turn, it pairs the others where
// just one on each side is spelled alike.
[[nodiscard]] Match match(const Tree& found, const Tree& expected,
                          std::initializer_list<Spelling> spellings = {});

}  // namespace tensorferry
