#include <xxhash.h>

#include <map>

#include "format/ocdbt/database.h"

namespace tensorferry::ocdbt {
namespace {

constexpr std::int64_t kLeafBytes = 2 * kMiB;

}  // namespace

std::string data_file(const Staging& staging, std::size_t number) {
  return "d/" + staging.unique_name(fmt::format("{:06}", number));
}

void IndexWriter::add(std::string key, std::string inline_value) {
  push({std::move(key), std::nullopt, std::move(inline_value)});
}

void IndexWriter::add(std::string key, const Reference& reference) { push({std::move(key), reference}); }

void IndexWriter::push(Pending entry) {
  leaf_bytes_ += static_cast<std::int64_t>(sizeof entry + entry.key.size() + entry.value.size());
  leaf_.push_back(std::move(entry));
  if (leaf_bytes_ >= kLeafBytes) close_leaf();
}

void IndexWriter::close_leaf() {
  std::vector<std::string> files;
  std::map<std::size_t, std::size_t> place_in_table;
  std::vector<Item> items;
  Statistics statistics{std::ssize(leaf_)};
  for (Pending& entry : leaf_) {
    if (entry.reference) {
      const auto [place, is_new] = place_in_table.try_emplace(entry.reference->file, files.size());
      if (is_new) files.push_back(data_file(staging_, entry.reference->file));
      entry.reference->file = place->second;
      statistics.value_bytes += entry.reference->length;
    }
    items.push_back({entry.key, entry.reference, entry.value});
  }
  const std::string node = encode_node(0, files, items, {});
  statistics.tree_bytes = std::ssize(node);
  statistics_.push_back(statistics);
  children_.push_back({leaf_.front().key, Reference{0, std::ssize(nodes_), std::ssize(node)}});
  nodes_ += node;
  leaf_.clear();
  leaf_bytes_ = 0;
}

std::map<std::string, std::int64_t> IndexWriter::finish() {
  if (!leaf_.empty()) close_leaf();
  // An attempt that was resumed may be only slow, and must not write its own index over this one.
  const std::string node_file =
      "d/" + staging_.unique_name(fmt::format("{:016x}-index", XXH3_64bits(nodes_.data(), nodes_.size())));
  Statistics total;
  std::vector<Item> items;
  for (std::size_t i = 0; i < children_.size(); ++i) {
    items.push_back({children_[i].key, children_[i].reference});
    total.keys += statistics_[i].keys;
    total.value_bytes += statistics_[i].value_bytes;
  }
  std::optional<Reference> root = items.empty() ? std::nullopt : items.front().reference;
  const int height = items.size() > 1 ? 1 : 0;
  if (height > 0) {
    const std::string node = encode_node(height, std::vector<std::string>{node_file}, items, statistics_);
    root = {0, std::ssize(nodes_), std::ssize(node)};
    nodes_ += node;
  }
  total.tree_bytes = std::ssize(nodes_);
  std::map<std::string, std::int64_t> sizes;
  const auto put = [&](const std::string& name, const std::string& content) {
    staging_.put(prefix_ + name, content);
    sizes[name] = std::ssize(content);
  };
  if (root) put(node_file, nodes_);
  put(kManifestFile, encode_manifest(node_file, root, height, total));
  return sizes;
}

}  // namespace tensorferry::ocdbt
