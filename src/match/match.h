// The one matcher, which compares a tree that was found with the tree that is expected.
//
// match() pairs their leaves and returns a Match. If that is not ok(), diagnose() (diagnosis.h) turns it into
// one Diagnosis with a likely cause. Its evidence lists tensors as Folds (fold.h), so that a weight takes one
// line for all layers.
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
  std::vector<std::size_t> missing;  // indices into the expected tree
  std::vector<std::size_t> surplus;  // indices into the found tree

  // Zero matches is never success.
  [[nodiscard]] bool ok() const {
    return !matched.empty() && misshapen.empty() && missing.empty() && surplus.empty();
  }
};

// Maps a path to a canonical form, which its other spellings share.
using Spelling = Path (*)(const Path&);

// Pairs the leaves that have the same path. Then, for each of `spellings` in turn, it pairs the others where
// just one on each side is spelled alike.
[[nodiscard]] Match match(const Tree& found, const Tree& expected,
                          std::initializer_list<Spelling> spellings = {});

// Gives the leaves of `flat` the keys of those in `like` that join to the same name. safetensors stores only
// that name, so it cannot tell a slash in a key from one between keys.
void adopt_keys(Tree& flat, const Tree& like);

}  // namespace tensorferry
