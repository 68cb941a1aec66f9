#include "recipe/layer_section.h"

#include <algorithm>

#include "core/error.h"
#include "core/model_limits.h"
#include "core/text.h"
#include "maxtext/patterns.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kMaxSites = 32;

// Gives an Error of `make` the line of `node`.
template <class Make>
auto at_line_of(const Yaml& node, const Make& make) {
  try {
    return make();
  } catch (const Error& error) {
    throw advise(node.error(error.problem()), error.cause(), error.fix());
  }
}

std::vector<Site> read_sites(const Yaml& list) {
  require_at_most(std::ssize(list.items()), kMaxSites, "sites", list.where);
  return mapped(list.items(), [](const Yaml& node) {
    node.allow_only({"at", "holds", "stacks"});
    const std::string& at = node.at("at").text();
    const std::string holds = node.find("holds") != nullptr ? node.at("holds").text() : "all";
    const auto stacks = mapped(node.items("stacks"), [](const Yaml& axis) { return axis.text(); });
    return at_line_of(node, [&] { return make_site(at, holds, stacks); });
  });
}

std::int64_t read_index(const Yaml& node, std::int64_t most) {
  if (const auto index = parse_index(node.text()); index && *index <= most) return *index;
  throw node.error(fmt::format("`{}` is a whole number from 0 to {}", printable(node.key), most));
}

// Cuts the layers from `first` on into blocks, and joins neighbours whose layers are of the same kinds.
std::vector<LayerSegment> evaluate_segments(const Recipe& recipe, Scope& scope, std::int64_t first) {
  const auto value = [&](const char* key, const Value& absent) {
    const auto found = recipe.layers.find(key);
    return found == recipe.layers.end() ? absent : scope.traversed(found->second);
  };
  std::vector<Value::List> blocks;
  std::int64_t layer = 0;
  scope.for_each(kLayer, [&] {
    if (layer++ < first) return;
    if (blocks.empty() || value("starts_block", true).is_true()) blocks.emplace_back();
    blocks.back().push_back(value("kind", {}));
  });
  std::vector<LayerSegment> segments;
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    if (i == 0 || blocks[i] != blocks[i - 1]) segments.push_back({0, std::ssize(blocks[i])});
    ++segments.back().blocks;
  }
  return segments;
}

void evaluate_borrowers(const Expression& borrows, Scope& scope, LayerPlan& plan) {
  std::int64_t layer = 0;
  scope.for_each(kLayer, [&] {
    if (scope.holds(borrows)) {
      const Path module = parse_path(scope.text(borrows));
      if (layer == 0 || (!plan.borrowers.empty() && module != plan.borrowed))
        throw invalid("{}: layers can borrow one module, and the first layer has its own", borrows.where);
      plan.borrowed = module;
      plan.borrowers.insert(layer);
    }
    ++layer;
  });
}

}  // namespace

SharedPattern read_pattern(const Yaml& section, SharedPattern inherited) {
  section.allow_only({"scheme", "scanned", "unscanned", "root", "axis", "lifted", "cycle", "leading",
                      "dense_layers", "starts_block", "kind", "borrows"});
  if (const Yaml* scheme = section.find("scheme")) {
    const std::string& name = scheme->text();
    inherited = at_line_of(*scheme, [&] { return pattern_named(name); });
  } else if (section.find("scanned") != nullptr) {
    inherited = nullptr;
  }
  if (std::ranges::all_of(section.entries(), [](const Yaml& entry) {
        return entry.key == "scheme" || !plan_field(entry.key).empty();
      }))
    return inherited;

  auto own = inherited ? std::make_shared<LayerPattern>(*inherited) : std::make_shared<LayerPattern>();
  own->name = "layers";
  if (const Yaml* sites = section.find("scanned")) own->scanned = read_sites(*sites);
  if (const Yaml* sites = section.find("unscanned")) own->unscanned = read_sites(*sites);
  if (const Yaml* root = section.find("root")) own->root = root->text();
  if (const Yaml* axis = section.find("axis")) own->axis = static_cast<int>(read_index(*axis, 1));
  for (const Yaml& module : section.entries("lifted"))
    own->lifted[module.key] = read_index(module, kMaxLayers);
  if (own->scanned.empty()) throw section.error("`layers` needs a `scheme`, or sites under `scanned`");
  if (own->root.find('/') != std::string::npos) throw section.at("root").error("`root` is one key, or ''");
  return own;
}

std::string plan_field(std::string_view key) {
  if (key == "dense_layers") return "leading";
  return std::string(is_among(key, {"cycle", "leading", "starts_block", "kind", "borrows"}) ? key : "");
}

LayerPlan evaluate_plan(const Recipe& recipe, Scope& scope) {
  const auto number = [&](const char* key) {
    const auto found = recipe.layers.find(key);
    return found == recipe.layers.end() ? 0 : scope.integer(found->second, 0, kMaxLayers);
  };
  LayerPlan plan{recipe.pattern, scope.count(kLayer), number("cycle"),
                 recipe.pattern->has_leading() ? number("leading") : 0};
  if (recipe.pattern->has_segments()) plan.segments = evaluate_segments(recipe, scope, plan.leading);
  if (const auto borrows = recipe.layers.find("borrows"); borrows != recipe.layers.end())
    evaluate_borrowers(borrows->second, scope, plan);
  return plan;
}

}  // namespace tensorferry
