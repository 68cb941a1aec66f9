#include <openssl/evp.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <nlohmann/json.hpp>

#include "core/json.h"
#include "core/text.h"
#include "format/limits.h"
#include "format/orbax/leaf_types.h"
#include "format/orbax/tree_metadata.h"

namespace tensorferry::orbax {
namespace {

using nlohmann::json;

// Returns the keys as Python spells a tuple. Readers only need it to be unique.
std::string tuple_of(const Path& path) {
  std::string text = "(";
  for (const Key& key : path) {
    if (&key != path.data()) text += ", ";
    text += "'" + boost::replace_all_copy(boost::replace_all_copy(key.text, "\\", "\\\\"), "'", "\\'") + "'";
  }
  return text + (path.size() == 1 ? ",)" : ")");
}

std::string entry_of(const Leaf& leaf) {
  std::string keys;
  for (const Key& key : leaf.path) {
    keys += fmt::format(R"({}{{"key":{},"key_type":{}}})", keys.empty() ? "" : ",", json_string(key.text),
                        key.is_index ? kIndexKey : kDictKey);
  }
  return fmt::format(
      R"({}:{{"key_metadata":[{}],"value_metadata":{{"value_type":"{}","skip_deserialize":{}}}}})",
      json_string(tuple_of(leaf.path)), keys, std::ranges::find(kLeafTypes, leaf.kind, &LeafType::kind)->name,
      leaf.kind > Leaf::Kind::kString);
}

std::string url_safe_base64(const std::string& text) {
  std::vector<unsigned char> coded(text.size() / 3 * 4 + 5);
  coded.resize(EVP_EncodeBlock(coded.data(), reinterpret_cast<const unsigned char*>(text.data()),
                               static_cast<int>(text.size())));
  std::ranges::replace(coded, '+', '-');
  std::ranges::replace(coded, '/', '_');
  return {coded.begin(), coded.end()};
}

}  // namespace

std::map<std::string, std::string> encode_tree(const Tree& tree, bool zarr3, bool ocdbt) {
  std::string entries = R"({"tree_metadata":{)";
  json strings;
  json shardings;
  json arrays;
  for (const Leaf& leaf : tree) {
    if (&leaf != tree.data()) entries += ',';
    entries += entry_of(leaf);
    if (leaf.kind == Leaf::Kind::kString) {
      json* place = &strings;
      for (const std::string& part : split(stored_name(leaf.path), '/')) place = &(*place)[part];
      *place = leaf.text;
    } else if (leaf.kind == Leaf::Kind::kRandomKey) {
      const std::string name = stored_name(leaf.path);
      shardings[url_safe_base64(name)] =
          R"({"sharding_type": "SingleDeviceSharding", "device_str": "cpu:0"})";
      const json fields{{"param_name", name},
                        {"write_shape", leaf.tensor.shape()},
                        {"chunk_shape", leaf.tensor.shape()},
                        {"ext_metadata", {{"random_key_impl", leaf.text}}}};
      arrays["array_metadatas"].push_back({{"array_metadata", fields}});
    }
  }
  entries += fmt::format(
      R"(}},"use_ocdbt":{},"use_zarr3":{},"store_array_data_equal_to_fill_value":true,"custom_metadata":null}})",
      ocdbt, zarr3);
  std::map<std::string, std::string> files;
  files[kTreeFile] = std::move(entries);
  if (!strings.is_null()) files[kStringsFile] = dump_json(strings);
  if (!shardings.is_null()) files[kShardingFile] = dump_json(shardings);
  if (!arrays.is_null()) files[kArrayMetadataFile] = dump_json(arrays);
  for (const auto& [name, content] : files) require_within(kMaxTreeFileBytes, name, content);
  return files;
}

}  // namespace tensorferry::orbax
