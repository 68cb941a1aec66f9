#include "format/safetensors/reader.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <unordered_map>

#include "core/error.h"
#include "core/json.h"
#include "core/text.h"
#include "format/flat_array.h"
#include "format/model_files.h"
#include "format/safetensors/header.h"
#include "format/sidecar.h"

namespace tensorferry::safetensors {
namespace {

// From each tensor's name to the shard that should hold it.
using WeightMap = std::unordered_map<std::string, std::string>;

void append_leaves(std::vector<TensorEntry> entries, const Extent& data, const Sidecar::File* record,
                   Tree& tree) {
  const auto misfit = [&] {
    return damaged("{} does not fit the record of it in its sidecar", data.file->location().shown());
  };
  if (record != nullptr && record->slab_elements.size() != entries.size()) throw misfit();
  std::span<const std::uint32_t> crcs;
  if (record != nullptr) crcs = record->slab_crcs;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    TensorEntry& entry = entries[i];
    Grid slabs = one_cell(entry.shape);
    std::span<const std::uint32_t> own;
    if (record != nullptr) {
      slabs.cell = slab_shape(entry.shape, record->slab_elements[i]);
      if (slabs.size() > std::ssize(crcs)) throw misfit();
      own = crcs.first(slabs.size());
      crcs = crcs.subspan(own.size());
    }
    Path path = parse_path(entry.name);
    tree.push_back({std::move(path), flat_array(std::move(entry.name), entry.dtype, slabs,
                                                {data.file, data.offset + entry.offset, entry.length},
                                                {own.begin(), own.end()})});
  }
}

// `holders` gets the shard that each tensor was found in.
void read_shard(const Location& folder, const std::string& name, const Sidecar& sidecar,
                Checkpoint& checkpoint, WeightMap& holders) {
  const Location location = folder / name;
  const auto file = std::make_shared<FileRef>(location, location.stat());
  file->require(0, 0);
  const std::int64_t size = file->open()->entry().size;
  std::string head;
  std::vector<TensorEntry> entries;
  try {
    const std::string start = Extent{file, 0, std::min<std::int64_t>(size, 32)}.read(32);
    head = Extent{file, 0, head_size(start, size)}.read(kLengthBytes + kMaxJsonBytes);
    entries = decode_head(head, size);
  } catch (const Error& error) {
    throw about(location.shown(), error);
  }
  for (const TensorEntry& entry : entries) {
    if (const auto [other, is_new] = holders.try_emplace(entry.name, name); !is_new) {
      throw damaged("{} is stored twice: in {} and in {}", printable(entry.name),
                    (folder / other->second).shown(), location.shown());
    }
  }
  const Sidecar::File* record = sidecar.verify(name, location, size, head);
  checkpoint.has_checksums = checkpoint.has_checksums && record != nullptr;
  append_leaves(std::move(entries), {file, std::ssize(head)}, record, checkpoint.tree);
}

WeightMap read_index(const Location& file) {
  const nlohmann::json index = parse_json(file.read(kMaxJsonBytes), file.shown());
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object() || map->empty()) {
    throw damaged("{} has no weight_map that lists tensors", file.shown());
  }
  WeightMap shards;
  for (const auto& [name, shard] : map->items()) {
    if (!shard.is_string()) throw damaged("{} names no file for {}", file.shown(), printable(name));
    const std::string_view path = shard.get_ref<const std::string&>();
    shards.emplace(name, path.substr(path.starts_with("./") ? 2 : 0));
  }
  return shards;
}

// With no index, names such as model-00002-of-00003.safetensors still tell all the shards.
std::set<std::string> shards_by_name(const Location& folder, const std::vector<std::string>& files) {
  const std::string& name = files.front();
  const std::size_t of = name.rfind("-of-");
  const std::size_t dash = of == std::string::npos || of == 0 ? std::string::npos : name.rfind('-', of - 1);
  std::set<std::string> shards{name};
  if (dash != std::string::npos) {
    const std::int64_t count =
        parse_index(name.substr(of + 4, name.size() - kSuffix.size() - of - 4)).value_or(0);
    for (std::int64_t i = 1; i <= std::min(count, std::ssize(files) + 1); ++i) {
      shards.insert(fmt::format("{}-{:0{}}{}", name.substr(0, dash), i, of - dash - 1, name.substr(of)));
    }
  }
  const bool all_present = std::ranges::includes(files, shards);
  if (all_present && shards.size() < files.size()) {
    throw advise(
        invalid("{} holds several safetensors files and no index: {}", folder.shown(), listed(files)), {},
        "give the path of one of them");
  }
  return shards;
}

Checkpoint open_shards(const Location& folder, const std::set<std::string>& shards, const Sidecar& sidecar,
                       const WeightMap& index) {
  Checkpoint checkpoint{.location = folder, .provenance = sidecar.model, .has_checksums = true};
  WeightMap holders;
  for (const std::string& shard : shards) read_shard(folder, shard, sidecar, checkpoint, holders);
  for (const auto& [name, shard] : index) {
    if (holders.contains(name)) continue;
    throw advise(
        damaged("{} lacks {}, which the index places there", (folder / shard).shown(), printable(name)),
        "the shards and the index come from different saves.");
  }
  const auto path_less = [](const Leaf& a, const Leaf& b) {
    return std::ranges::lexicographical_compare(a.path, b.path, natural_less, &Key::text, &Key::text);
  };
  std::ranges::sort(checkpoint.tree, path_less);
  return checkpoint;
}

}  // namespace

std::string sidecar_beside(std::string_view name) { return fmt::format("{}.{}", name, kSidecarFile); }

Checkpoint open_file(const Location& file) {
  const Location folder = file.parent();
  const Location own = folder / sidecar_beside(file.name());
  if (file.name() == kIndexFile || (file.name() == kSingleFile && !own.is_file())) return open_folder(folder);
  Checkpoint checkpoint =
      open_shards(folder, {file.name()}, read_sidecar(own.is_file() ? own : folder / kSidecarFile), {});
  checkpoint.location = file;
  return checkpoint;
}

Checkpoint open_folder(const Location& folder) {
  std::vector<std::string> files;
  std::vector<std::string> indexes;
  for (const Entry& entry : folder.list()) {
    if (entry.is_folder || entry.name.starts_with('.') || !is_weights_file(entry.name)) continue;
    (entry.name.ends_with(kSuffix) ? files : indexes).push_back(entry.name);
  }
  WeightMap index;
  std::set<std::string> shards;
  // In the order in which transformers looks.
  if (std::ranges::binary_search(files, kSingleFile)) {
    shards = {kSingleFile};
  } else if (indexes.size() == 1 || std::ranges::binary_search(indexes, kIndexFile)) {
    index = read_index(folder / (indexes.size() == 1 ? indexes.front() : kIndexFile));
    for (const auto& [name, shard] : index) shards.insert(shard);
  } else if (files.empty()) {
    throw invalid("{} holds no safetensors file", folder.shown());
  } else {
    shards = shards_by_name(folder, files);
  }

  const Location own = folder / sidecar_beside(*shards.begin());
  Checkpoint checkpoint =
      open_shards(folder, shards, read_sidecar(own.is_file() ? own : folder / kSidecarFile), index);
  std::erase_if(files, [&](const std::string& file) { return shards.contains(file); });
  if (!files.empty()) checkpoint.notes.push_back("not read, as no part of the model: " + listed(files));
  checkpoint.files = find_model_files(folder);
  if (checkpoint.files.contains(kConfigFile)) {
    checkpoint.format = Checkpoint::Format::kHuggingFace;
    if ((folder / kAdapterConfigFile).is_file()) {
      checkpoint.notes.emplace_back("this is the base model alone: the PEFT adapter beside it is not merged");
    }
  } else {
    checkpoint.files.merge(find_model_files(folder / kCarriedFolder));
  }
  return checkpoint;
}

}  // namespace tensorferry::safetensors
