#include "maxtext/address.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "maxtext/paths.h"

namespace tensorferry {
namespace {

// Splits `layers_3` or `layers.3` into its name and its number.
std::pair<std::string_view, std::optional<std::int64_t>> split_number(std::string_view key) {
  const std::size_t cut = key.find_last_of("_.");
  const auto number = cut == std::string::npos ? std::nullopt : parse_index(key.substr(cut + 1));
  return {number ? key.substr(0, cut) : key, number};
}

void refuse_other_layouts(std::string_view key) {
  for (const auto& [word, reason] : layer_catalog().refused) {
    if (key.find(word) == std::string_view::npos) continue;
    throw advise(invalid("the tree has decoder/{}: {}", printable(key), reason), "",
                 "use a checkpoint with scanned or unscanned layers");
  }
}

// Returns the keys above `mark` in each leaf that has it. If only factors count, any other weight below the
// mark shows that the tree is no adapter.
std::set<Path> prefixes_of(const Tree& tree, const Path& mark, bool only_factors) {
  std::set<Path> prefixes;
  for (const Leaf& leaf : tree) {
    const auto found = std::search(leaf.path.begin(), leaf.path.end(), mark.begin(), mark.end());
    if (found == leaf.path.end() || !leaf.tensor || role_of(leaf) != Role::kParameter) continue;
    if (only_factors && !is_factor(leaf)) return {};
    if (std::ranges::count(leaf.path, kDecoder, &Key::text) == 0) prefixes.emplace(leaf.path.begin(), found);
  }
  return prefixes;
}

std::set<Path> prefixes_of(const Tree& tree, const LayerPattern& pattern) {
  std::set<Path> prefixes;
  for (const Path& mark : pattern.marks) prefixes.merge(prefixes_of(tree, mark, false));
  for (const Path& mark : pattern.adapter_marks) prefixes.merge(prefixes_of(tree, mark, true));
  return prefixes;
}

}  // namespace

LayerKeys::LayerKeys(std::string root, const SharedPattern& own) : root_(std::move(root)) {
  patterns_ = layer_catalog().patterns;
  if (own && std::ranges::count(patterns_, own) == 0) patterns_.push_back(own);
  std::erase_if(patterns_, [&](const SharedPattern& pattern) { return pattern->root != root_; });
  stems_.insert(layer_catalog().spellings.begin(), layer_catalog().spellings.end());
  for (const SharedPattern& pattern : patterns_) {
    for (const auto* sites : {&pattern->scanned, &pattern->unscanned}) {
      for (const Site& site : *sites) {
        if (!site.suffix.empty()) suffixes_.insert(site.suffix);
        for (const std::string& key : split(site.keys, '/')) {
          const std::string stem = key.substr(0, key.find("_#"));
          stems_[stem] = stem;
        }
      }
    }
  }
}

LayerKeys LayerKeys::of(const Tree& tree, const SharedPattern& known) {
  LayerKeys usual(kDecoder, known);
  if (std::ranges::any_of(tree, [&](const Leaf& leaf) { return usual.address_of(leaf.path).has_value(); }))
    return usual;
  if (known && known->root != kDecoder) return LayerKeys(known->root, known);
  return marked_prefixes(tree).empty() ? usual : LayerKeys("");
}

bool LayerKeys::is_layer_key(std::string_view key) const { return stems_.contains(split_number(key).first); }

// Extends `address` by `layers`, `layers_3`, `layers.3` or `layers/3`. Returns false if the next key is none
// of them.
bool LayerKeys::take_key(const Path& path, Address& address) const {
  if (address.end == path.size()) return false;
  const std::string& key = path[address.end].text;
  auto [name, number] = split_number(key);
  const auto stem = stems_.find(name);
  if (stem == stems_.end()) return false;
  const std::string slash = address.keys.empty() ? "" : "/";
  address.at += slash + (number ? key.substr(0, name.size() + 1) + "#" : key);
  if (++address.end < path.size() && !number) {
    number = parse_index(path[address.end].text);
    if (number) {
      ++address.end;
      address.at += "/#";
    }
  }
  address.keys += slash + stem->second + (number ? "_#" : "");
  if (!number) return true;
  if (*number >= kMaxLayers)
    throw invalid("{} is in layer {}, and the limit is {} layers", printable(path), *number, kMaxLayers);
  address.numbers.push_back(*number);
  return true;
}

std::optional<Address> LayerKeys::address_of(const Path& path) const {
  const auto root = std::ranges::find_if(
      path, [&](const Key& key) { return root_.empty() ? is_layer_key(key.text) : key.text == root_; });
  if (path.end() - root < 2) return std::nullopt;
  Address address{.root = static_cast<std::size_t>(root - path.begin())};
  address.begin = address.end = address.root + (root_.empty() ? 0 : 1);
  if (!is_layer_key(path[address.begin].text)) refuse_other_layouts(path[address.begin].text);
  while (take_key(path, address)) {
  }
  if (address.keys.empty()) return std::nullopt;
  for (const std::string& suffix : suffixes_) {
    if (address.end < path.size() && path[address.end].text.ends_with(suffix)) address.suffix = suffix;
  }
  return address;
}

std::optional<Address> address_of(const Path& path) {
  static const LayerKeys usual;
  return usual.address_of(path);
}

std::set<Path> marked_prefixes(const Tree& tree) {
  std::set<Path> prefixes;
  for (const SharedPattern& pattern : layer_catalog().patterns) prefixes.merge(prefixes_of(tree, *pattern));
  return prefixes;
}

Path readdress(const Path& path, const Address& address, const Path& keys, const std::string& root) {
  Path result;
  result.reserve(path.size() - (address.end - address.root) + keys.size() + 1);
  result.insert(result.end(), path.begin(), path.begin() + static_cast<std::ptrdiff_t>(address.root));
  if (!root.empty()) result.push_back({root});
  result.insert(result.end(), keys.begin(), keys.end());
  result.insert(result.end(), path.begin() + static_cast<std::ptrdiff_t>(address.end), path.end());
  return result;
}

}  // namespace tensorferry
