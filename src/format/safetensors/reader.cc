#include "format/safetensors/reader.h"

#include <simdjson.h>

#include <algorithm>
#include <mutex>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/json.h"
#include "core/parallel.h"
#include "core/text.h"
#include "format/flat_array.h"
#include "format/model_files.h"
#include "format/safetensors/header.h"
#include "format/sidecar.h"

namespace tensorferry::safetensors {
namespace {

// The tensors that an index lists, each with the shard that should hold it.
struct ShardIndex {
  std::set<std::string, std::less<>> shards;
  std::vector<std::pair<std::string, const std::string*>> tensors;
};

struct Shard {
  Extent data;
  std::vector<TensorEntry> entries;
  const Sidecar::File* record;
};

// A tensor of a shard, and where its checksums start in the shard's record.
struct Place {
  std::string_view name;
  const Shard* shard;
  std::size_t entry;
  std::size_t first_crc;
};

Shard read_shard(const Location& folder, const std::string& name, const Sidecar& sidecar) {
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
  return {{file, std::ssize(head)}, std::move(entries), sidecar.verify(name, location, size, head)};
}

Grid slabs_of(const Shard& shard, std::size_t entry) {
  const Shape& shape = shard.entries[entry].shape;
  return shard.record != nullptr ? Grid{shape, slab_shape(shape, shard.record->slab_elements[entry])}
                                 : one_cell(shape);
}

void add_places(const Shard& shard, std::vector<Place>& places) {
  const Sidecar::File* record = shard.record;
  const auto misfit = [&] {
    return damaged("{} does not fit the record of it in its sidecar", shard.data.file->location().shown());
  };
  if (record != nullptr && record->slab_elements.size() != shard.entries.size()) throw misfit();
  std::size_t crcs = 0;
  for (std::size_t i = 0; i < shard.entries.size(); ++i) {
    places.push_back({shard.entries[i].name, &shard, i, crcs});
    if (record != nullptr) crcs += slabs_of(shard, i).size();
  }
  if (record != nullptr && record->slab_crcs.size() != crcs) throw misfit();
}

Leaf leaf_at(const Place& place) {
  const auto& [data, entries, record] = *place.shard;
  const TensorEntry& entry = entries[place.entry];
  const Grid slabs = slabs_of(*place.shard, place.entry);
  std::span<const std::uint32_t> crcs;
  if (record != nullptr) crcs = std::span(record->slab_crcs).subspan(place.first_crc, slabs.size());
  return {parse_path(entry.name),
          flat_array(entry.name, entry.dtype, slabs, {data.file, data.offset + entry.offset, entry.length},
                     {crcs.begin(), crcs.end()})};
}

ShardIndex read_index(const Location& file) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  std::string text = file.read(kMaxJsonBytes);
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  ShardIndex index;
  simdjson::dom::parser parser;
  simdjson::dom::object map;
  if (parser.parse(text)["weight_map"].get(map) != simdjson::SUCCESS || map.size() == 0) {
    // The slower parser tells the line and column.
    std::ignore = parse_json(text, file.shown());
    throw damaged("{} has no weight_map that lists tensors", file.shown());
  }
  if (map.size() > kMaxLeaves)
    throw invalid("{} lists more than the limit of {}", file.shown(), counted(kMaxLeaves, "tensor"));
  for (const auto [name, value] : map) {
    std::string_view shard;
    if (value.get(shard) != simdjson::SUCCESS)
      throw damaged("{} names no file for {}", file.shown(), printable(name));
    index.tensors.emplace_back(name,
                               &*index.shards.emplace(shard.substr(shard.starts_with("./") ? 2 : 0)).first);
  }
  return index;
}

// Both lists are in the order of their names.
void require_listed(const Location& folder, const ShardIndex& index, const std::vector<Place>& places) {
  auto place = places.begin();
  for (const auto& [name, shard] : index.tensors) {
    while (place != places.end() && natural_less(place->name, name)) ++place;
    if (place != places.end() && place->name == name) continue;
    throw advise(
        damaged("{} lacks {}, which the index places there", (folder / *shard).shown(), printable(name)),
        "the shards and the index come from different saves.");
  }
}

// With no index, names such as model-00002-of-00003.safetensors still tell all the shards.
std::set<std::string, std::less<>> shards_by_name(const Location& folder,
                                                  const std::vector<std::string>& files) {
  const std::string& name = files.front();
  const std::size_t of = name.rfind("-of-");
  const std::size_t dash = of == std::string::npos || of == 0 ? std::string::npos : name.rfind('-', of - 1);
  std::set<std::string, std::less<>> shards{name};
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

Checkpoint open_shards(const Location& folder, ShardIndex index) {
  const Location own = folder / sidecar_beside(*index.shards.begin());
  const Sidecar sidecar = read_sidecar(own.is_file() ? own : folder / kSidecarFile);
  Checkpoint checkpoint{.location = folder, .provenance = sidecar.model, .has_checksums = true};
  const std::vector<std::string> names(index.shards.begin(), index.shards.end());
  std::vector<Shard> shards(names.size());
  TensorQuota quota;
  std::mutex counting;
  parallel_for(names.size(), requests_in_flight(folder), [&](std::size_t i) {
    shards[i] = read_shard(folder, names[i], sidecar);
    const std::scoped_lock lock(counting);
    try {
      for (const TensorEntry& entry : shards[i].entries) quota.add(entry.name);
    } catch (const Error& error) {
      throw about(folder.shown(), error);
    }
  });
  std::vector<Place> places;
  for (const Shard& shard : shards) {
    add_places(shard, places);
    checkpoint.has_checksums = checkpoint.has_checksums && shard.record != nullptr;
  }
  // A merge sort makes use of the runs that are in order already.
  std::ranges::stable_sort(places, natural_less, &Place::name);
  std::ranges::stable_sort(index.tensors, natural_less,
                           [](const auto& tensor) { return std::string_view(tensor.first); });
  if (const auto twice = std::ranges::adjacent_find(places, {}, &Place::name); twice != places.end()) {
    throw damaged("{} is stored twice: in {} and in {}", printable(twice->name),
                  twice[0].shard->data.file->location().shown(),
                  twice[1].shard->data.file->location().shown());
  }
  require_listed(folder, index, places);
  checkpoint.tree.reserve(places.size());
  std::ranges::transform(places, std::back_inserter(checkpoint.tree), leaf_at);
  return checkpoint;
}

}  // namespace

std::string sidecar_beside(std::string_view name) { return fmt::format("{}.{}", name, kSidecarFile); }

Checkpoint open_file(const Location& file) {
  const Location folder = file.parent();
  if (file.name() == kIndexFile ||
      (file.name() == kSingleFile && !(folder / sidecar_beside(kSingleFile)).is_file()))
    return open_folder(folder);
  Checkpoint checkpoint = open_shards(folder, {{file.name()}});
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
  ShardIndex index;
  // In the order in which transformers looks.
  if (std::ranges::binary_search(files, kSingleFile)) {
    index.shards = {kSingleFile};
  } else if (indexes.size() == 1 || std::ranges::binary_search(indexes, kIndexFile)) {
    index = read_index(folder / (indexes.size() == 1 ? indexes.front() : kIndexFile));
  } else if (files.empty()) {
    throw invalid("{} holds no safetensors file", folder.shown());
  } else {
    index.shards = shards_by_name(folder, files);
  }

  const bool is_adapter = index.shards.contains(kAdapterFile);
  std::erase_if(files, [&](const std::string& file) { return index.shards.contains(file); });
  Checkpoint checkpoint = open_shards(folder, std::move(index));
  if (!files.empty()) checkpoint.notes.push_back("not read, as no part of the model: " + listed(files));
  checkpoint.files = find_model_files(folder);
  if (checkpoint.files.contains(kConfigFile) && !is_adapter) {
    checkpoint.format = Checkpoint::Format::kHuggingFace;
    if ((folder / kAdapterConfigFile).is_file()) {
      checkpoint.notes.emplace_back(
          "this is the base model alone: the PEFT adapter beside it is not merged unless --adapter names it");
    }
  } else {
    checkpoint.files.merge(find_model_files(folder / kCarriedFolder));
  }
  return checkpoint;
}

}  // namespace tensorferry::safetensors
