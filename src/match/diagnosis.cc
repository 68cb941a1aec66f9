// Each rule below recognizes one kind of difference. The first that applies gives the diagnosis.
#include "match/diagnosis.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <unordered_set>

#include "core/text.h"

namespace tensorferry {
namespace {

using Names = std::vector<std::string>;
using Finding = std::optional<Diagnosis>;

struct Case {
  const Tree& found;
  const Tree& expected;
  const Match& match;
  Names missing, surplus;
};

Names names_of(const Tree& tree, const std::vector<std::size_t>& indices) {
  Names names;
  for (const std::size_t index : indices) names.push_back(join(tree[index].path));
  return names;
}

auto containing(std::string_view part) {
  return [part](std::string_view name) { return name.find(part) != std::string_view::npos; };
}

bool mentions(const Names& names, std::string_view part) {
  return std::ranges::any_of(names, containing(part));
}

std::string tensors(std::size_t count) { return counted(static_cast<std::int64_t>(count), "tensor"); }

Finding fused(const Case& c) {
  struct Fusion {
    std::string_view fused, part, what, flag;
  };
  static constexpr std::array<Fusion, 3> kFusions{{
      {"/qkv_proj/", "/query/", "query, key and value are fused in `qkv_proj`", "fused_qkv"},
      {"/wi/kernel/", "/wi_0/kernel", "MLP's two input kernels are fused in `wi`", "fused_mlp"},
      {"/wi/", "/wi_0", "experts' two input kernels are fused in `wi`", "prefuse_moe_weights"},
  }};
  for (const Fusion& fusion : kFusions) {
    const auto is_fused = [&](const std::string& name) { return containing(fusion.fused)(name + "/"); };
    if (std::ranges::none_of(c.surplus, is_fused) || !mentions(c.missing, fusion.part)) continue;
    return Diagnosis{
        fmt::format("its {}, but the model has them apart", fusion.what), "",
        fmt::format("it was saved with {}=true. Fused weights are not taken apart.", fusion.flag)};
  }
  return std::nullopt;
}

Finding adapter(const Case& c) {
  const auto is_factor = containing("lora_");
  if (!std::ranges::all_of(c.surplus, is_factor)) return std::nullopt;
  const auto has_factors = [&](const Tree& tree) {
    return std::ranges::any_of(tree, [&](const Leaf& leaf) { return is_factor(join(leaf.path)); });
  };
  if (has_factors(c.found) && has_factors(c.expected)) {
    if (!std::ranges::all_of(c.missing, is_factor) || !c.match.misshapen.empty()) return std::nullopt;
    return Diagnosis{"its LoRA adapter is on other modules than the model's", "",
                     "it was trained with other targets (lora_module_path), or on another model."};
  }
  if (c.surplus.empty()) return std::nullopt;
  if (c.surplus.size() == c.found.size()) {
    return Diagnosis{
        "it holds only a LoRA adapter, and none of the model's weights", "",
        "a LoRA run saves the adapter alone; the weights are in the checkpoint that it started from."};
  }
  if (!c.missing.empty() || !c.match.misshapen.empty()) return std::nullopt;
  return Diagnosis{
      fmt::format("it holds a LoRA adapter ({}), for which the model has no place",
                  tensors(c.surplus.size())),
      "", "the adapter has not been merged. The weights without it are those from before the tuning."};
}

// Finds the change of prefix that turns a surplus name into the first missing one, and tries it on all the
// others.
Finding renamed(const Case& c) {
  if (c.missing.empty() || c.surplus.empty()) return std::nullopt;
  const std::string& wanted = c.missing.front();
  const auto ending = [&](const std::string& name) {
    return std::mismatch(wanted.rbegin(), wanted.rend(), name.rbegin(), name.rend()).first - wanted.rbegin();
  };
  const std::string& twin = *std::ranges::max_element(c.surplus, {}, ending);
  const auto prefix = [&](const std::string& name) {
    return std::string(name.begin(), name.end() - ending(twin));
  };
  const std::string from = prefix(twin);
  const std::string to = prefix(wanted);
  const std::unordered_set<std::string_view> missing(c.missing.begin(), c.missing.end());
  const auto explained =
      static_cast<std::size_t>(std::ranges::count_if(c.surplus, [&](const std::string& name) {
        return name.starts_with(from) && missing.contains(to + name.substr(from.size()));
      }));
  if (2 * explained <= c.missing.size() || explained < 2) return std::nullopt;
  return Diagnosis{
      fmt::format("its tensors are named like {}, but the model has {}", printable(twin), printable(wanted)),
      "",
      fmt::format("it was saved under another naming, which accounts for {} of the {} missing.", explained,
                  tensors(c.missing.size()))};
}

// Returns `model.layers.` and 3 for `model.layers.3.mlp`.
std::optional<std::pair<std::string_view, std::int64_t>> layer_of(std::string_view name) {
  constexpr std::string_view kWord = "layers";
  const std::size_t at = name.find(kWord);
  if (at == std::string_view::npos || at + kWord.size() == name.size()) return std::nullopt;
  const std::string_view stem = name.substr(0, at + kWord.size() + 1);
  name.remove_prefix(stem.size());
  const std::optional<std::int64_t> number = parse_index(name.substr(0, name.find_first_of("./")));
  if (!number) return std::nullopt;
  return std::pair{stem, *number};
}

std::int64_t count_layers(const Tree& tree, std::string_view stem) {
  std::unordered_set<std::int64_t> numbers;
  for (const Leaf& leaf : tree) {
    const std::string name = join(leaf.path);
    if (const auto layer = layer_of(name); layer && layer->first == stem) numbers.insert(layer->second);
  }
  return std::ssize(numbers);
}

Finding layer_count(const Case& c) {
  for (const Names* names : {&c.missing, &c.surplus}) {
    const auto name =
        std::ranges::find_if(*names, [](const std::string& name) { return layer_of(name).has_value(); });
    if (name == names->end()) continue;
    const std::string_view stem = layer_of(*name)->first;
    const std::int64_t have = count_layers(c.found, stem);
    const std::int64_t want = count_layers(c.expected, stem);
    if (have == want || have == 0 || want == 0) continue;
    return Diagnosis{fmt::format("it has {}, but the model has {}", counted(have, "layer"), want), "",
                     c.match.misshapen.empty()
                         ? "the config gives another depth (num_hidden_layers, base_num_decoder_layers) than "
                           "it was saved with."
                         : "it is another size of the model: its layers differ in shape too."};
  }
  return std::nullopt;
}

Finding shapes(const Case& c) {
  if (c.match.misshapen.empty()) return std::nullopt;
  using Pair = Match::Pair;
  const auto all_are = [&](const auto& test) {
    return std::ranges::all_of(c.match.misshapen, [&](const Pair& pair) {
      const Leaf& found = c.found[pair.found];
      const Tensor& expected = c.expected[pair.expected].tensor;
      return found.tensor && expected && found.tensor.rank() == expected.rank() &&
             test(join(found.path), found.tensor.shape(), expected.shape());
    });
  };
  const auto is_transposed = [](const std::string& /*name*/, const Shape& has, const Shape& wants) {
    return std::ranges::is_permutation(has, wants);
  };
  const auto has_other_rows = [](const std::string& name, const Shape& has, const Shape& wants) {
    const std::size_t width = containing("logits_dense")(name) ? 0 : 1;
    const bool is_table = width == 0 || containing("embed")(name) || containing("lm_head")(name);
    return is_table && has.size() == 2 && has[width] == wants[width];
  };
  std::string cause;
  if (all_are(is_transposed)) {
    cause = "the sizes are the model's in another order, so it was saved transposed.";
  } else if (all_are(has_other_rows)) {
    cause = "the vocabulary has another size (vocab_size): it was padded, or tokens were added.";
  } else if (c.match.misshapen.size() > 1 && c.missing.empty() && c.surplus.empty() &&
             all_are([](const auto&...) { return true; })) {
    cause = "the config is that of another size of the model.";
  }
  return Diagnosis{
      fmt::format("it has {} of another shape than the model's", tensors(c.match.misshapen.size())), "",
      cause};
}

Finding nothing_matches(const Case& c) {
  if (!c.match.matched.empty()) return std::nullopt;
  if (c.found.empty()) return Diagnosis{"it holds no tensors"};
  return Diagnosis{fmt::format("nothing matches: it has {}, and the model has {} with other names",
                               tensors(c.found.size()), c.expected.size())};
}

Finding head(const Case& c) {
  if (c.missing.size() + c.surplus.size() != 1) return std::nullopt;
  const std::string& name = c.missing.empty() ? c.surplus.front() : c.missing.front();
  if (!containing("logits_dense")(name) && !containing("lm_head")(name)) return std::nullopt;
  return Diagnosis{fmt::format(
      "it {} output head, {}, and the model's head is {}tied to the embedding "
      "(tie_word_embeddings, logits_via_embedding)",
      c.missing.empty() ? "has an" : "lacks the", printable(name), c.missing.empty() ? "" : "not ")};
}

Finding other_tensors(const Case& c) {
  if (c.surplus.empty())
    return Diagnosis{fmt::format("it lacks {} of the model's", tensors(c.missing.size()))};
  if (c.missing.empty())
    return Diagnosis{fmt::format("it has {} for which the model has no place", tensors(c.surplus.size()))};
  return Diagnosis{fmt::format("it lacks {} of the model's, and has {} for which the model has no place",
                               tensors(c.missing.size()), c.surplus.size())};
}

std::string section(std::string_view title, std::size_t count, const Names& lines) {
  constexpr std::size_t kMostLines = 16;
  if (lines.empty()) return "";
  std::string text = fmt::format("  {} ({}):\n", title, tensors(count));
  for (std::size_t i = 0; i < std::min(lines.size(), kMostLines); ++i) text += "    " + lines[i] + "\n";
  if (lines.size() > kMostLines)
    text += fmt::format("    and {} more like these\n", lines.size() - kMostLines);
  return text;
}

}  // namespace

Diagnosis diagnose(const Tree& found, const Tree& expected, const Match& match) {
  const Case c{found, expected, match, names_of(expected, match.missing), names_of(found, match.surplus)};
  Finding finding;
  for (const auto rule :
       {fused, adapter, renamed, layer_count, shapes, nothing_matches, head, other_tensors}) {
    if (!finding) finding = rule(c);
  }
  Diagnosis diagnosis = finding.value_or(Diagnosis{});
  const Differences lines = list_differences(found, expected, match);
  diagnosis.evidence =
      section("misshapen", match.misshapen.size(), lines.misshapen) +
      section("missing", match.missing.size(), lines.missing) +
      section("surplus", match.surplus.size(), lines.surplus) +
      fmt::format("  Matching: {} of the model's {}.", match.matched.size(), tensors(expected.size()));
  return diagnosis;
}

}  // namespace tensorferry
