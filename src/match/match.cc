#include "match/match.h"

#include <unordered_map>

#include "core/error.h"
#include "match/diagnosis.h"

namespace tensorferry {
namespace {

struct PathHash {
  std::size_t operator()(const Path* path) const {
    constexpr std::size_t kPrime = 1'000'003;
    std::size_t hash = 0;
    for (const Key& key : *path) hash = hash * kPrime + std::hash<std::string>()(key.text);
    return hash;
  }
};

struct SamePath {
  bool operator()(const Path* a, const Path* b) const { return *a == *b; }
};

bool same_shape(const Tensor& a, const Tensor& b) { return a && b ? a.shape() == b.shape() : !a && !b; }

}  // namespace

Match match(const Tree& found, const Tree& expected) {
  std::unordered_map<const Path*, std::size_t, PathHash, SamePath> index(found.size());
  for (std::size_t i = 0; i < found.size(); ++i) index.emplace(&found[i].path, i);
  Match result;
  std::vector<bool> paired(found.size());
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const auto entry = index.find(&expected[i].path);
    if (entry == index.end()) {
      result.missing.push_back(i);
      continue;
    }
    paired[entry->second] = true;
    const bool fits = same_shape(found[entry->second].tensor, expected[i].tensor);
    (fits ? result.matched : result.misshapen).push_back({entry->second, i});
  }
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (!paired[i]) result.surplus.push_back(i);
  }
  return result;
}

void require_match(const Tree& found, const Tree& expected, const std::string& subject) {
  const Match result = match(found, expected);
  if (result.ok()) return;
  throw about(subject, {Error::Kind::kMismatch, diagnose(found, expected, result).text()});
}

}  // namespace tensorferry
