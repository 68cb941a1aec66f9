#include "lora/fingerprint.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "engine/sums.h"
#include "kernel/checksum.h"
#include "maxtext/layers.h"
#include "maxtext/paths.h"
#include "view/lower.h"
#include "view/views.h"

namespace tensorferry::lora {
namespace {

constexpr std::int64_t kMostSummedBytes = kGiB;

// One weight of the flat form. Without a multiplier, its values count regardless of their position.
struct Term {
  std::string kind;
  std::optional<std::uint32_t> multiplier;
};

// A tower or a prediction head has kinds of its own, since a base may come without it.
Term ordered_term(const Path& flat_path, bool has_layers) {
  const Path path = canonical_path(flat_path);
  const bool is_apart = has_layers && path.size() > 2 && path.front().text != "decoder";
  return {(is_apart ? path.front().text + ":" : "") + weight_kind(path), crc32c(bytes_of(join(path))) | 1};
}

// A record with only unordered sums is checked on the norms, which tell most models apart, and on the
// smallest adapted kind, which reveals an earlier merge. `bytes` has the size of each kind.
std::set<std::string> kinds_to_read(const std::map<std::string, std::int64_t>& bytes, const Value& sums,
                                    const std::set<std::string>& adapted) {
  // A vision tower or a prediction head that only one side has adds to the same kinds as the layers.
  const auto is_on_one_side = [&](const auto& kind) {
    return kind.first.ends_with("/kernel") && bytes.contains(kind.first) == sums[kind.first].is_null();
  };
  if (std::ranges::any_of(sums.map(), is_on_one_side) || std::ranges::any_of(bytes, is_on_one_side))
    return {"decoder_norm/scale"};
  std::set<std::string> kinds;
  std::pair<std::int64_t, std::string> smallest{kMostSummedBytes, ""};
  for (const auto& [kind, size] : bytes) {
    if (kind.ends_with("/scale")) kinds.insert(kind);
    // Converters differ in how they round the scale that some families have in their queries.
    if (adapted.contains(kind) && kind.ends_with("/kernel") && kind != "query/kernel")
      smallest = std::min(smallest, {size, kind});
  }
  kinds.insert(smallest.second);
  return kinds;
}

}  // namespace

std::vector<SumTerms> sum_terms(Tree weights) {
  std::map<const Source*, std::size_t> indices;
  for (Leaf& leaf : weights) {
    leaf.tensor = zeros(DType::kBfloat16, leaf.tensor.shape());
    indices.emplace(&source_of(leaf.tensor), indices.size());
  }
  FlatTree flat = probe([&] { return flatten_layers(weights, std::nullopt); });
  std::vector<SumTerms> all(weights.size());
  for (const Leaf& leaf : flat.layout ? flat.tree : weights) {
    const std::size_t index = indices.at(&source_of(leaf.tensor));
    const Term term = ordered_term(leaf.path, flat.layout.has_value());
    SumTerms& terms = all[index];
    terms.kind = term.kind;
    if (leaf.tensor.rank() < weights[index].tensor.rank()) terms.place = place_of(leaf.tensor);
    terms.multipliers.resize(volume(terms.place.layers));
    terms.multipliers.at(terms.place.layer) = term.multiplier.value_or(1);
  }
  return all;
}

std::vector<std::string> differing_kinds(const Tree& flat, const Value& base, const BaseCheck& check,
                                         Resources resources) {
  const bool is_ordered = base["ordered_sums"].is_true();
  const Value sums = base[is_ordered ? "ordered_sums" : "sums"];
  const auto term_of = [&](const Path& path) {
    return is_ordered ? ordered_term(path, check.is_maxtexts) : Term{weight_kind(path)};
  };
  std::map<std::string, std::int64_t> bytes;
  for (const Leaf& leaf : flat) bytes[term_of(leaf.path).kind] += leaf.tensor.bytes();

  std::vector<std::string> differing;
  std::set<std::string> wanted;
  if (is_ordered) {
    for (const auto& [kind, sum] : sums.map()) {
      if (!check.reads_little || kind.ends_with("/scale") || kind.ends_with("norm/w") ||
          kind.ends_with("norm/weight"))
        wanted.insert(kind);
      // Only MaxText's kinds tell a tower, which a base may lack, from the text model.
      if (check.is_maxtexts && !bytes.contains(kind) && kind.ends_with("/kernel") &&
          kind.find(':') == std::string::npos)
        differing.push_back(kind);
    }
    for (const std::string& path : check.skipped) wanted.erase(term_of(parse_path(path)).kind);
  } else {
    wanted = kinds_to_read(bytes, sums, check.reads_little ? std::set<std::string>() : check.adapted);
  }

  std::vector<Summand> summands;
  for (const Leaf& leaf : flat) {
    const Term term = term_of(leaf.path);
    if (wanted.contains(term.kind) && !sums[term.kind].is_null() && is_wide_float(leaf.tensor.dtype()))
      summands.push_back({leaf.tensor, term.kind, term.multiplier});
  }
  for (const auto& [kind, sum] : add_up(std::move(summands), std::move(resources))) {
    if (sums[kind] != Value(fmt::format("{:08x}", sum))) differing.push_back(kind);
  }
  return differing;
}

}  // namespace tensorferry::lora
