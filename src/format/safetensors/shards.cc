#include "format/safetensors/shards.h"

#include <algorithm>

#include "core/error.h"
#include "core/json.h"
#include "core/lists.h"
#include "core/text.h"
#include "format/safetensors/header.h"
#include "format/safetensors/reader.h"

namespace tensorferry::safetensors {
namespace {

constexpr std::int64_t kShardBytes = 5'000'000'000;

void require_storable(const Leaf& leaf, const std::string& name) {
  if (info(leaf.tensor.dtype()).safetensors.empty()) {
    throw advise(
        invalid("{} is {}, which safetensors cannot hold", printable(name), name_of(leaf.tensor.dtype())), {},
        "use --to orbax");
  }
  if (name == "__metadata__") throw invalid("safetensors keeps the name __metadata__ for itself");
}

}  // namespace

std::vector<std::vector<const Leaf*>> assign_shards(
    const Tree& tree, bool one_file, const std::function<std::int64_t(const Leaf&)>& bytes_of) {
  auto named = mapped(tree, [](const Leaf& leaf) { return std::pair(join(leaf.path), &leaf); });
  std::ranges::sort(named, natural_less, [](const auto& pair) -> const std::string& { return pair.first; });
  std::vector<std::vector<const Leaf*>> shards(1);
  std::int64_t bytes = 0;
  TensorQuota quota;
  for (std::size_t i = 0; i < named.size(); ++i) {
    const auto& [name, leaf] = named[i];
    quota.add(name);
    require_storable(*leaf, name);
    if (i > 0 && named[i - 1].first == name)
      throw invalid("two paths would share the stored name {}", printable(name));
    const std::int64_t more = bytes_of(*leaf);
    if (!one_file && bytes > 0 && bytes + more > kShardBytes) {
      shards.emplace_back();
      bytes = 0;
    }
    bytes += more;
    shards.back().push_back(leaf);
  }
  return shards;
}

std::string shard_name(std::size_t index, std::size_t count) {
  return count > 1 ? fmt::format("model-{:05}-of-{:05}{}", index + 1, count, kSuffix) : kSingleFile;
}

void ShardRecords::add_shard(const PartedFile& file, const std::string& head) {
  ++shards_;
  shard_ = file.name();
  sidecar_.record(shard_, head);
  sidecar_.files[shard_].size = file.size();
  total_bytes_ += file.size() - std::ssize(head);
}

void ShardRecords::add_tensor(const std::string& name, const Grid& slabs,
                              std::span<const std::uint32_t> crcs) {
  Sidecar::File& record = sidecar_.files[shard_];
  record.slab_elements.push_back(volume(slabs.cell));
  record.slab_crcs.insert(record.slab_crcs.end(), crcs.begin(), crcs.end());
  weight_map_ += fmt::format("{}    {}: \"{}\"", weight_map_.empty() ? "" : ",\n", json_string(name), shard_);
}

void ShardRecords::put(Staging& staging, const std::string& sidecar_name) {
  if (shards_ > 1) {
    const std::string index = fmt::format(
        "{{\n  \"metadata\": {{\n    \"total_size\": {}\n  }},\n  \"weight_map\": {{\n{}\n  }}\n}}\n",
        total_bytes_, weight_map_);
    staging.put(kIndexFile, index);
    sidecar_.record(kIndexFile, index);
  }
  sidecar_.id.clear();  // The same tree gives the same bytes.
  staging.put(sidecar_name, encode_sidecar(sidecar_));
}

}  // namespace tensorferry::safetensors
