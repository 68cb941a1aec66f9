#include "match/match.h"

#include <map>
#include <unordered_map>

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

Match match(const Tree& found, const Tree& expected, std::initializer_list<Spelling> spellings) {
  std::unordered_map<const Path*, std::size_t, PathHash, SamePath> index(found.size());
  for (std::size_t i = 0; i < found.size(); ++i) index.emplace(&found[i].path, i);
  std::vector<std::size_t> partners(expected.size(), found.size());
  std::vector<bool> is_paired(found.size());
  const auto pair = [&](std::size_t ours, std::size_t theirs) { is_paired[partners[theirs] = ours] = true; };
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (const auto entry = index.find(&expected[i].path); entry != index.end()) pair(entry->second, i);
  }
  for (const Spelling spell : spellings) {
    std::map<Path, std::array<std::vector<std::size_t>, 2>> alike;
    for (std::size_t i = 0; i < found.size(); ++i) {
      if (!is_paired[i]) alike[spell(found[i].path)][0].push_back(i);
    }
    for (std::size_t i = 0; i < expected.size(); ++i) {
      if (partners[i] == found.size()) alike[spell(expected[i].path)][1].push_back(i);
    }
    for (const auto& [path, sides] : alike) {
      if (sides[0].size() == 1 && sides[1].size() == 1) pair(sides[0].front(), sides[1].front());
    }
  }

  Match result;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (partners[i] == found.size()) {
      result.missing.push_back(i);
    } else {
      const bool fits = same_shape(found[partners[i]].tensor, expected[i].tensor);
      (fits ? result.matched : result.misshapen).push_back({partners[i], i});
    }
  }
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (!is_paired[i]) result.surplus.push_back(i);
  }
  return result;
}

void adopt_keys(Tree& flat, const Tree& like) {
  const Match pairs = match(flat, like, {[](const Path& path) { return Path{{join(path)}}; }});
  for (const auto& [ours, theirs] : pairs.matched) flat[ours].path = like[theirs].path;
}

}  // namespace tensorferry
