#include "maxtext/patterns.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>

#include "core/embedded.h"
#include "core/error.h"
#include "core/text.h"

namespace tensorferry {
namespace {

// `words` are in the order of the enumerators.
template <class Enum>
Enum enumerator_of(std::string_view word, const std::vector<std::string>& words) {
  const auto found = std::ranges::find(words, word);
  if (found == words.end()) throw invalid("`{}` is unknown here; {}", printable(word), suggest(word, words));
  return static_cast<Enum>(found - words.begin());
}

Coordinate coordinate_named(std::string_view word) {
  return enumerator_of<Coordinate>(word, {"layer", "segment", "block", "position"});
}

void add_site_key(std::string key, Site& site) {
  std::string stem = key;
  if (const std::size_t brace = key.find('{'); brace != std::string::npos && key.ends_with('}')) {
    site.numbers.push_back(coordinate_named(key.substr(brace + 1, key.size() - brace - 2)));
    key.replace(brace, std::string::npos, "#");
    stem = key.ends_with("_#") ? key.substr(0, key.size() - 2) : key;
  }
  const bool is_index = key == "#" && !site.at.empty() && !site.at.ends_with('#');
  if (!is_index && (stem.empty() || stem.find_first_of("{}#*.") != std::string::npos ||
                    parse_index(stem.substr(stem.rfind('_') + 1)))) {
    throw invalid("a key of `at` is a name, or has a number as in layers_{{layer}} and layers/{{layer}}");
  }
  const std::string slash = site.at.empty() ? "" : "/";
  site.keys += is_index ? "_#" : slash + key;
  site.at += slash + key;
}

void require_distinct_layers(const Site& site) {
  using enum Coordinate;
  std::vector<Coordinate> all = site.numbers;
  append(all, site.stacks);
  const auto is_just = [&](Coordinate which) { return all == std::vector{which}; };
  if (site.holds == Site::Holds::kAll && !is_just(kLayer))
    throw invalid("a site that holds all layers has `layer`, in `at` or in `stacks`, and nothing else");
  if (site.holds == Site::Holds::kOutside && (!is_just(kLayer) || !site.stacks.empty()))
    throw invalid("a site that holds the layers outside the blocks has {{layer}} in `at`, and nothing else");
  if ((site.holds == Site::Holds::kLeading || site.holds == Site::Holds::kTrailing) && !is_just(kPosition))
    throw invalid("a site of leading or trailing layers has `position`, and nothing else");
  if (site.is_in_blocks() &&
      (!site.has(kBlock) || site.has(kLayer) || std::set(all.begin(), all.end()).size() < all.size() ||
       std::ranges::count(site.stacks, kSegment) > 0)) {
    throw invalid("a site of blocks has `block` once, and may have `position`, and {{segment}} in `at`");
  }
}

template <class Test>
bool any_site(const LayerPattern& pattern, const Test& test) {
  return std::ranges::any_of(pattern.scanned, test) || std::ranges::any_of(pattern.unscanned, test);
}

std::vector<std::string> words_of(const YAML::Node& node) {
  return node.as<std::vector<std::string>>(std::vector<std::string>());
}

std::vector<Site> read_builtin_sites(const YAML::Node& nodes) {
  std::vector<Site> sites;
  for (const YAML::Node& node : nodes) {
    Site& site = sites.emplace_back(
        make_site(node["at"].Scalar(), node["holds"].as<std::string>("all"), words_of(node["stacks"])));
    site.needs = node["needs"].as<std::string>("");
    site.older = node["older"].as<bool>(!site.needs.empty());
  }
  return sites;
}

SharedPattern read_builtin_pattern(const std::string& name, const YAML::Node& node) {
  auto pattern = std::make_shared<LayerPattern>();
  pattern->name = name;
  pattern->root = node["root"].as<std::string>(pattern->root);
  pattern->axis = node["axis"].as<int>(pattern->axis);
  pattern->cycle = node["cycle"].as<std::int64_t>(0);
  pattern->scanned = read_builtin_sites(node["scanned"]);
  if (node["unscanned"]) pattern->unscanned = read_builtin_sites(node["unscanned"]);
  for (const auto& entry : node["lifted"]) pattern->lifted[entry.first.Scalar()] = entry.second.as<int>();
  pattern->marks = mapped(words_of(node["marks"]), parse_path);
  pattern->adapter_marks = mapped(words_of(node["adapter_marks"]), parse_path);
  return pattern;
}

LayerCatalog read_catalog() {
  const YAML::Node root = YAML::Load(std::string(embedded_files().at("layers.yaml")));
  LayerCatalog catalog;
  std::map<std::string, SharedPattern> named;
  for (const auto& entry : root["schemes"]) {
    catalog.patterns.push_back(read_builtin_pattern(entry.first.Scalar(), entry.second));
    named[entry.first.Scalar()] = catalog.patterns.back();
  }
  for (const YAML::Node& node : root["markers"]) {
    catalog.markers.push_back({words_of(node["keys"]),
                               node["scheme"] ? named.at(node["scheme"].Scalar()) : nullptr,
                               node["cycle"].as<std::int64_t>(0), node["whole_blocks"].as<bool>(false)});
  }
  for (const auto& entry : root["spellings"]) catalog.spellings[entry.first.Scalar()] = entry.second.Scalar();
  for (const auto& entry : root["refused"]) catalog.refused[entry.first.Scalar()] = entry.second.Scalar();
  const YAML::Node modules = root["modules"];
  for (const YAML::Node& name : modules["roots"]) catalog.modules.roots.insert(name.Scalar());
  for (const YAML::Node& name : modules["routers"]) catalog.modules.routers.insert(name.Scalar());
  catalog.modules.router_biases = modules["router_biases"].Scalar();
  for (const auto& table : modules["tables"])
    catalog.modules.tables[table.first.Scalar()] = table.second.Scalar();
  catalog.modules.tower = modules["tower"].Scalar();
  return catalog;
}

}  // namespace

bool Site::has(Coordinate which) const {
  return std::ranges::count(numbers, which) + std::ranges::count(stacks, which) > 0;
}

Path Site::spell(const Coordinates& layer) const {
  Path path = parse_path(at);
  auto number = numbers.begin();
  for (Key& key : path) {
    if (key.text.ends_with('#')) key.text.replace(key.text.size() - 1, 1, std::to_string(layer[*number++]));
  }
  return path;
}

Site make_site(std::string_view at, std::string_view holds, const std::vector<std::string>& stacks) {
  Site site{.holds = enumerator_of<Site::Holds>(
                holds, {"all", "outside", "leading", "trailing", "blocks", "local", "global"}),
            .stacks = mapped(stacks, coordinate_named)};
  if (const std::size_t star = at.find("/*"); star != std::string_view::npos) {
    site.suffix = at.substr(star + 2);
    at = at.substr(0, star);
  }
  for (const std::string& key : split(at, '/')) add_site_key(key, site);
  require_distinct_layers(site);
  return site;
}

bool LayerPattern::has_leading() const {
  return any_site(*this, [](const Site& site) {
    return site.holds == Site::Holds::kLeading || site.holds == Site::Holds::kOutside;
  });
}

bool LayerPattern::has_cycle() const {
  return !has_segments() && any_site(*this, [](const Site& site) {
    return site.is_in_blocks() && (site.holds != Site::Holds::kBlocks || site.has(Coordinate::kPosition));
  });
}

bool LayerPattern::has_segments() const {
  return any_site(*this, [](const Site& site) { return site.has(Coordinate::kSegment); });
}

const LayerCatalog& layer_catalog() {
  static const LayerCatalog instance = read_catalog();
  return instance;
}

SharedPattern pattern_named(std::string_view name) {
  std::vector<std::string> names;
  for (const SharedPattern& pattern : layer_catalog().patterns) {
    if (pattern->name == name) return pattern;
    names.push_back(pattern->name);
  }
  throw invalid("there is no layer scheme \"{}\"; there are {}", printable(name),
                listed(names, names.size()));
}

const Marker* find_marker(const std::set<std::string_view>& keys) {
  for (const Marker& marker : layer_catalog().markers) {
    if (std::ranges::all_of(marker.keys, [&](const std::string& key) { return keys.contains(key); }))
      return &marker;
  }
  return nullptr;
}

}  // namespace tensorferry
