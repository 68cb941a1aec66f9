#include "maxtext/schemes.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>

#include "core/embedded.h"
#include "core/error.h"
#include "core/text.h"

namespace tensorferry {
namespace {

using Words = std::map<std::string, std::string, std::less<>>;

struct Catalog {
  std::vector<Scheme> schemes;
  std::vector<Marker> markers;
  Words stems;  // maps each layer key, without its number, to its current spelling
  std::set<std::string> suffixes;
  Words refused;
  ModuleNames modules;
};

Coordinate read_coordinate(const YAML::Node& node) {
  return node.Scalar() == "block" ? Coordinate::kBlock : Coordinate::kPosition;
}

void read_sites(const YAML::Node& nodes, bool older, std::vector<Site>& sites, Catalog& catalog) {
  using enum Site::Holds;
  static const std::map<std::string, Site::Holds> holdings{
      {"all", kAll},       {"dense", kDense},        {"moe", kMoe}, {"blocks", kBlocks}, {"local", kLocal},
      {"global", kGlobal}, {"remainder", kRemainder}};
  for (const YAML::Node& node : nodes) {
    Site site{.keys = node["at"].Scalar(), .holds = holdings.at(node["holds"].Scalar()), .older = older};
    if (const std::size_t star = site.keys.find("/*"); star != std::string::npos) {
      site.suffix = site.keys.substr(star + 2);
      site.keys.resize(star);
      catalog.suffixes.insert(site.suffix);
    }
    if (node["number"]) site.number = read_coordinate(node["number"]);
    for (const YAML::Node& axis : node["stacks"]) site.stacks.push_back(read_coordinate(axis));
    for (const std::string& key : split(site.keys, '/')) {
      const std::string stem = key.substr(0, key.find("_#"));
      catalog.stems[stem] = stem;
    }
    sites.push_back(std::move(site));
  }
}

Catalog read_catalog() {
  const YAML::Node root = YAML::Load(std::string(embedded_files().at("layers.yaml")));
  Catalog catalog;
  for (const auto& entry : root["schemes"]) {
    Scheme scheme{entry.first.Scalar(), entry.second["cycle"].as<std::int64_t>(0)};
    read_sites(entry.second["scanned"], false, scheme.scanned, catalog);
    read_sites(entry.second["older"], true, scheme.scanned, catalog);
    read_sites(entry.second["unscanned"], false, scheme.unscanned, catalog);
    if (scheme.unscanned.empty())
      scheme.unscanned.push_back({.keys = "layers_#", .number = Coordinate::kBlock});
    catalog.schemes.push_back(std::move(scheme));
  }
  for (const YAML::Node& node : root["markers"]) {
    catalog.markers.push_back({node["keys"].as<std::vector<std::string>>(),
                               node["scheme"].as<std::string>(""), node["cycle"].as<std::int64_t>(0),
                               node["whole_blocks"].as<bool>(false)});
  }
  for (const auto& entry : root["spellings"]) catalog.stems[entry.first.Scalar()] = entry.second.Scalar();
  for (const auto& entry : root["refused"]) catalog.refused[entry.first.Scalar()] = entry.second.Scalar();
  const YAML::Node modules = root["modules"];
  for (const YAML::Node& name : modules["roots"]) catalog.modules.roots.insert(name.Scalar());
  for (const YAML::Node& name : modules["routers"]) catalog.modules.routers.insert(name.Scalar());
  catalog.modules.router_biases = modules["router_biases"].Scalar();
  catalog.modules.tower = modules["tower"].Scalar();
  return catalog;
}

const Catalog& catalog() {
  static const Catalog instance = read_catalog();
  return instance;
}

// Extends `address` by `layers`, `layers_3`, `layers.3` or `layers/3`. Returns false if the next key is none
// of them.
bool take_layer_key(const Path& path, Address& address) {
  if (address.end == path.size()) return false;
  const std::string_view key = path[address.end].text;
  const std::size_t cut = key.find_last_of("_.");
  std::optional<std::int64_t> number =
      cut == std::string::npos ? std::nullopt : parse_index(key.substr(cut + 1));
  const auto stem = catalog().stems.find(number ? key.substr(0, cut) : key);
  if (stem == catalog().stems.end()) return false;
  ++address.end;
  if (!number && address.end < path.size()) {
    number = parse_index(path[address.end].text);
    if (number) ++address.end;
  }
  address.number = number.value_or(address.number);
  if (address.number >= kMaxLayers) {
    throw invalid("{} is in layer {}, and the limit is {} layers", printable(path), address.number,
                  kMaxLayers);
  }
  address.keys += (address.keys.empty() ? "" : "/") + stem->second + (number ? "_#" : "");
  address.respelled =
      address.respelled || key != stem->second + (number ? "_" + std::to_string(address.number) : "");
  return true;
}

void refuse_other_layouts(std::string_view key) {
  for (const auto& [word, reason] : catalog().refused) {
    if (key.find(word) == std::string_view::npos) continue;
    throw advise(invalid("the tree has decoder/{}: {}", printable(key), reason), "",
                 "use a checkpoint with scanned or unscanned layers");
  }
}

}  // namespace

const ModuleNames& module_names() { return catalog().modules; }

const std::vector<Scheme>& schemes() { return catalog().schemes; }

const Scheme& scheme_named(std::string_view name) {
  std::vector<std::string> names;
  for (const Scheme& scheme : schemes()) {
    if (scheme.name == name) return scheme;
    names.push_back(scheme.name);
  }
  throw invalid("there is no layer scheme \"{}\"; there are {}", printable(name), listed(names));
}

const Marker* find_marker(const std::set<std::string_view>& keys) {
  for (const Marker& marker : catalog().markers) {
    if (std::ranges::all_of(marker.keys, [&](const std::string& key) { return keys.contains(key); }))
      return &marker;
  }
  return nullptr;
}

std::optional<Address> address_of(const Path& path) {
  const auto decoder = std::ranges::find(path, "decoder", &Key::text);
  if (path.end() - decoder < 2) return std::nullopt;
  Address address;
  address.begin = address.end = static_cast<std::size_t>(decoder - path.begin()) + 1;
  refuse_other_layouts(path[address.begin].text);
  while (take_layer_key(path, address)) {
  }
  if (address.keys.empty()) return std::nullopt;
  for (const std::string& suffix : catalog().suffixes) {
    if (address.end < path.size() && path[address.end].text.ends_with(suffix)) address.suffix = suffix;
  }
  return address;
}

Path spell(std::string_view keys, std::int64_t number) {
  Path path = parse_path(keys);
  for (Key& key : path) {
    if (key.text.ends_with('#')) key.text.replace(key.text.size() - 1, 1, std::to_string(number));
  }
  return path;
}

Path readdress(const Path& path, const Address& address, const Path& keys) {
  Path result;
  result.reserve(path.size() - (address.end - address.begin) + keys.size());
  result.insert(result.end(), path.begin(), path.begin() + static_cast<std::ptrdiff_t>(address.begin));
  result.insert(result.end(), keys.begin(), keys.end());
  result.insert(result.end(), path.begin() + static_cast<std::ptrdiff_t>(address.end), path.end());
  return result;
}

}  // namespace tensorferry
