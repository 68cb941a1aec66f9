#include <simdjson.h>

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "format/limits.h"
#include "format/orbax/leaf_types.h"
#include "format/orbax/tree_metadata.h"

namespace tensorferry::orbax {
namespace {

using simdjson::ondemand::object;

template <class Read>
auto read_object(const std::string& json, Read read) try {
  simdjson::ondemand::parser parser;
  simdjson::ondemand::document document = parser.iterate(json.data(), json.size(), json.capacity());
  object root = document.get_object();
  return read(root);
} catch (const simdjson::simdjson_error& error) {
  throw damaged("it is malformed: {}", error.what());
}

void read_leaf(object entry, TreeMetadata& metadata) {
  Leaf& leaf = metadata.leaves.emplace_back();
  for (object key : entry["key_metadata"].get_array()) {
    if (leaf.path.size() == kMaxPathKeys)
      throw invalid("a path has more than the limit of {} keys", kMaxPathKeys);
    const std::string text{std::string_view(key["key"])};
    const std::int64_t type = key["key_type"];
    if (type == kIndexKey ? !parse_index(text) : type != kDictKey)
      throw damaged("the key {} cannot have the key_type {}", printable(text.substr(0, 200)), type);
    leaf.path.push_back({text, type == kIndexKey});
  }
  leaf.path.shrink_to_fit();
  object value = entry["value_metadata"];
  const std::string_view name = value["value_type"];
  const auto* type = std::ranges::find(kLeafTypes, name, &LeafType::name);
  if (type == kLeafTypes.end()) {
    throw invalid("{} has the custom type {}, which only the program that saved it can read",
                  printable(leaf.path), printable(name));
  }
  leaf.kind = type->kind;
  if (bool(value["skip_deserialize"]) && leaf.kind <= Leaf::Kind::kString)
    metadata.aggregated.insert(leaf.path);
}

// A partial save that fills an empty container leaves its entry behind, and Orbax ignores it.
void drop_filled_placeholders(TreeMetadata& metadata) {
  std::map<Path, bool> is_filled;
  for (const Leaf& leaf : metadata.leaves) {
    if (leaf.kind > Leaf::Kind::kString) is_filled[leaf.path] = false;
  }
  for (const Leaf& leaf : metadata.leaves) {
    auto before = is_filled.lower_bound(leaf.path);
    if (before == is_filled.begin()) continue;
    --before;
    if (std::ranges::mismatch(before->first, leaf.path).in1 == before->first.end()) before->second = true;
  }
  std::erase_if(metadata.leaves,
                [&](const Leaf& leaf) { return leaf.kind > Leaf::Kind::kString && is_filled.at(leaf.path); });
}

// Orbax takes a name for a JSON pointer, in which a slash opens an object.
void read_strings(object strings, const std::string& prefix, std::size_t depth, Quota& names,
                  std::map<std::string, std::string>& out) {
  if (depth > kMaxPathKeys) throw invalid("it is nested deeper than the limit of {}", kMaxPathKeys);
  for (auto field : strings) {
    const std::string name = prefix + std::string(std::string_view(field.unescaped_key()));
    names.add(name.size());
    if (field.value().type().value() == simdjson::ondemand::json_type::object) {
      read_strings(field.value(), name + "/", depth + 1, names, out);
    } else {
      out[name] = std::string_view(field.value());
    }
  }
}

}  // namespace

TreeMetadata decode_tree(const std::string& json) {
  return read_object(json, [](object& root) {
    TreeMetadata metadata;
    bool has_tree = false;
    Quota leaves = leaf_quota();
    for (auto field : root) {
      const std::string_view name = field.unescaped_key();
      if (field.value().type().value() == simdjson::ondemand::json_type::null) continue;
      if (name == "use_zarr3") metadata.zarr3 = field.value();
      if (name == "use_ocdbt") metadata.ocdbt = bool(field.value());
      if (name == "store_array_data_equal_to_fill_value") metadata.stores_every_chunk = field.value();
      if (name != "tree_metadata") continue;
      has_tree = true;
      for (auto entry : field.value().get_object()) {
        leaves.add(1);
        read_leaf(entry.value(), metadata);
      }
    }
    if (!has_tree) throw damaged("it has no tree_metadata");
    drop_filled_placeholders(metadata);
    return metadata;
  });
}

std::map<std::string, std::string> decode_key_types(const std::string& json) {
  if (json.find("random_key_impl") == std::string::npos) return {};
  return read_object(json, [](object& root) {
    std::map<std::string, std::string> generators;
    for (object entry : root["array_metadatas"].get_array()) {
      object array = entry["array_metadata"];
      const std::string_view name = array["param_name"];
      std::string_view generator;
      if (array["ext_metadata"]["random_key_impl"].get(generator) == simdjson::SUCCESS)
        generators.emplace(name, generator);
    }
    return generators;
  });
}

std::map<std::string, std::string> decode_strings(const std::string& json) {
  return read_object(json, [](object& root) {
    std::map<std::string, std::string> strings;
    Quota names = name_quota();
    read_strings(root, "", 0, names, strings);
    return strings;
  });
}

}  // namespace tensorferry::orbax
