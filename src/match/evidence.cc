// Builds the tables of a diagnosis.
#include <fmt/format.h>

#include <algorithm>

#include "core/text.h"
#include "match/diagnosis.h"
#include "match/fold.h"

namespace tensorferry {
namespace {

std::string type_of(const Leaf& leaf) {
  return leaf.tensor ? format_type(leaf.tensor.dtype(), leaf.tensor.shape()) : "(no tensor)";
}

struct Listing {
  std::vector<std::string> names, kinds;

  Listing() = default;
  Listing(const Tree& tree, const std::vector<std::size_t>& indices) {
    for (const std::size_t index : indices) add(tree[index], type_of(tree[index]));
  }

  void add(const Leaf& leaf, std::string kind) {
    names.push_back(join(leaf.path));
    kinds.push_back(std::move(kind));
  }

  [[nodiscard]] std::vector<std::string> lines() const {
    return mapped(fold_names(names, kinds),
                  [&](const Fold& fold) { return printable(fold.name) + "  " + kinds[fold.first]; });
  }
};

std::size_t common_ending(std::string_view a, std::string_view b) {
  return static_cast<std::size_t>(std::mismatch(a.rbegin(), a.rend(), b.rbegin(), b.rend()).first -
                                  a.rbegin());
}

}  // namespace

Error Diagnosis::error() const {
  return {Error::Kind::kMismatch, evidence.empty() ? problem : problem + "\n\n" + evidence, cause};
}

Differences list_differences(const Tree& found, const Tree& expected, const Match& match) {
  Listing misshapen;
  for (const Match::Pair& pair : match.misshapen) {
    misshapen.add(found[pair.found],
                  type_of(found[pair.found]) + ", but the model has " + type_of(expected[pair.expected]));
  }
  return {Listing(expected, match.missing).lines(), Listing(found, match.surplus).lines(), misshapen.lines()};
}

std::string contrast(const Tree& found, const Tree& expected, const Match& match) {
  Listing ours(found, match.surplus);
  Listing theirs(expected, match.missing);
  for (const Match::Pair& pair : match.misshapen) {
    ours.add(found[pair.found], type_of(found[pair.found]));
    theirs.add(expected[pair.expected], type_of(expected[pair.expected]));
  }
  if (ours.names.empty() || theirs.names.empty()) return "";
  const Fold wanted = std::ranges::max(fold_names(theirs.names, theirs.kinds), {}, &Fold::count);
  // Its twin is the first name that ends most like it, leaving aside an NNX `value` key.
  const Fold twin = std::ranges::max(fold_names(ours.names, ours.kinds), {}, [&](const Fold& fold) {
    std::string_view name = ours.names[fold.first];
    if (name.ends_with("/value")) name.remove_suffix(std::string_view("/value").size());
    return common_ending(name, theirs.names[wanted.first]);
  });
  const std::size_t width = std::max(printable(twin.name).size(), printable(wanted.name).size());
  const auto row = [&](std::string_view side, const Tree& tree, const Fold& fold, const Listing& listing) {
    return fmt::format("  {:<10} {:>14}   {:<{}}  {}\n", side, counted(std::ssize(tree), "tensor"),
                       printable(fold.name), width, listing.kinds[fold.first]);
  };
  return row("checkpoint", found, twin, ours) + row("model", expected, wanted, theirs) +
         fmt::format("  Matching as they are: {}.", counted(std::ssize(match.matched), "tensor"));
}

}  // namespace tensorferry
