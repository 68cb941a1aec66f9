#include "format/safetensors/reader.h"

#include <simdjson.h>

#include <algorithm>
#include <mutex>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/json.h"
#include "core/knowledge.h"
#include "core/parallel.h"
#include "core/text.h"
#include "format/flat_array.h"
#include "format/safetensors/header.h"
#include "format/sidecar.h"
#include "format/verified_file.h"
#include "kernel/checksum.h"
#include "store/flag.h"
#include "store/staging.h"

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
  std::uint32_t head_crc = 0;
  bool is_ours = false;  // false if another tool wrote it
  std::string maker;
  const Sidecar::File* record = nullptr;
};

// A tensor of a shard, and where its checksums start in the shard's record.
struct Place {
  std::string_view name;
  const Shard* shard;
  std::size_t entry;
  std::size_t first_crc;
};

Shard read_shard(const Location& folder, const std::string& name, const Sidecar& sidecar) {
  const Sidecar::File* record = sidecar.find(name);
  const Location location = folder / name;
  const auto file = std::make_shared<FileRef>(location, location.stat());
  file->require(0, 0);
  const std::int64_t size = file->open()->entry().size;
  std::string head;
  std::string maker;
  std::vector<TensorEntry> entries;
  try {
    const std::string start = Extent{file, 0, std::min<std::int64_t>(size, 32)}.read(32);
    head = Extent{file, 0, head_size(start, size)}.read(kLengthBytes + kMaxJsonBytes);
    entries = decode_head(head, size, &maker);
  } catch (const Error& error) {
    // A file that we recorded was valid when we wrote it, so it has been damaged.
    const bool is_damage = record != nullptr && error.kind() == Error::Kind::kInvalid;
    throw about(location.shown(), is_damage ? with_kind(Error::Kind::kDamaged, error) : error);
  }
  const bool is_ours = has_our_padding(head) || (record != nullptr && record->head_size == std::ssize(head));
  return {{file, std::ssize(head), size - std::ssize(head)},
          std::move(entries),
          crc32c(bytes_of(head)),
          is_ours,
          maker};
}

std::vector<std::string> recorded_shards(const Sidecar& sidecar) {
  std::vector<std::string> names;
  for (const auto& [name, record] : sidecar.files) {
    if (name.ends_with(kSuffix) && stays_inside(name) && !is_model_file(name) &&
        !name.starts_with(std::string(kCarriedFolder) + "/"))
      names.push_back(name);
  }
  return names;
}

// Gives each of `shards` its record, unless another tool has rewritten them all. With `is_whole`, they must
// be all that the sidecar lists.
void bind_to_records(const Location& folder, const Sidecar& sidecar, bool is_whole,
                     const std::vector<std::string>& names, std::vector<Shard>& shards) {
  const std::vector<std::string> recorded = recorded_shards(sidecar);
  if (recorded.empty() || std::ranges::none_of(shards, &Shard::is_ours)) return;
  const bool is_renamed =
      recorded.size() == 1 && shards.size() == 1 && recorded != names && !(folder / recorded.front()).stat();
  for (std::size_t i = 0; i < shards.size(); ++i) {
    Shard& shard = shards[i];
    const Location& file = shard.data.file->location();
    shard.record = sidecar.find(is_renamed ? recorded.front() : names[i]);
    if (shard.record == nullptr && is_whole) {
      throw advise(damaged("{} is not among the files that {} lists", file.shown(), kSidecarFile),
                   "the files are from different saves.");
    }
    // A file that is named on its own may just lie in the folder of another save.
    const bool is_foreign = !is_whole && is_renamed && shard.record->head_crc != shard.head_crc;
    if (is_foreign) shard.record = nullptr;
    if (shard.record == nullptr) continue;
    shard.record->require_size(file, shard.data.offset + shard.data.length);
    shard.record->require_crc(file, shard.head_crc);
  }
  if (!is_whole || is_renamed) return;
  for (const std::string& name : recorded) {
    if (std::ranges::binary_search(names, name)) continue;
    std::ignore = recorded_file(folder / name, *sidecar.find(name));
    throw damaged("{} was written with the model, and its index does not list it", (folder / name).shown());
  }
}

void require_recorded_index(const Location& folder, const Sidecar& sidecar) {
  if (sidecar.find(kIndexFile) != nullptr)
    std::ignore = sidecar.read(kIndexFile, folder / kIndexFile, kMaxJsonBytes);
}

// Returns whether the first shard that the sidecar lists is there with its size, so that the weights look
// like ours.
bool has_recorded_shard(const Location& folder, const Sidecar& sidecar) {
  const std::vector<std::string> names = recorded_shards(sidecar);
  return !names.empty() &&
         (folder / names.front()).stat().value_or(Entry()).size == sidecar.find(names.front())->size;
}

// A file that was written on its own has its own sidecar. Any other shares the folder's.
Sidecar sidecar_for(const Location& folder, const std::string& file) {
  const Location own = folder / sidecar_beside(file);
  return read_sidecar(own.is_file() ? own : folder / kSidecarFile);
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
  const auto& [data, entries, head_crc, is_ours, maker, record] = *place.shard;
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

// Returns the tensors of the index that are in no shard. Both lists are sorted by name.
std::vector<std::string> unstored_of(const ShardIndex& index, const std::vector<Place>& places) {
  std::vector<std::string> unstored;
  auto place = places.begin();
  for (const auto& [name, shard] : index.tensors) {
    while (place != places.end() && natural_less(place->name, name)) ++place;
    if ((place == places.end() || place->name != name) && !is_known("rebuilt_tensors", name))
      unstored.push_back(name);
  }
  return unstored;
}

// Returns whether two places hold one tensor. Throws Error if they hold different ones under one name.
bool is_repeated(const Place& a, const Place& b) {
  if (a.name != b.name) return false;
  const TensorEntry& first = a.shard->entries[a.entry];
  const TensorEntry& second = b.shard->entries[b.entry];
  bool is_same = a.shard != b.shard && first.dtype == second.dtype && first.shape == second.shape;
  for (std::int64_t done = 0; is_same && done < first.length; done += 8 * kMiB) {
    const auto piece = [&](const Extent& data, const TensorEntry& entry) {
      return Extent{data.file, data.offset + entry.offset + done, std::min(8 * kMiB, entry.length - done)}
          .read(kGiB);
    };
    is_same = piece(a.shard->data, first) == piece(b.shard->data, second);
  }
  if (is_same) return true;
  throw damaged("{} is stored twice, and differently: in {} and in {}", printable(a.name),
                a.shard->data.file->location().shown(), b.shard->data.file->location().shown());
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
    for (std::int64_t i = 1; i <= std::min(count, std::ssize(files) + 1); ++i)
      shards.insert(fmt::format("{}-{:0{}}{}", name.substr(0, dash), i, of - dash - 1, name.substr(of)));
  }
  const bool all_present = std::ranges::includes(files, shards);
  if (all_present && shards.size() < files.size()) {
    throw advise(
        invalid("{} holds several safetensors files and no index: {}", folder.shown(), listed(files)), {},
        "give the path of one of them");
  }
  return shards;
}

// An index is stale if none of its shards is there, and a whole series of others is.
void require_current(const Location& file, const ShardIndex& index, const std::vector<std::string>& files) {
  const auto is_there = [&](const std::string& shard) { return (file.parent() / shard).is_file(); };
  if (files.empty() || std::ranges::includes(files, index.shards) ||
      std::ranges::any_of(index.shards, is_there))
    return;
  const auto series = probe([&] { return shards_by_name(file.parent(), files); });
  if (!std::ranges::equal(series, files) || files.front().find("-of-") == std::string::npos) return;
  throw advise(damaged("{} names {}, and the folder has {}", file.shown(), printable(*index.shards.begin()),
                       listed(files, 2)),
               "the index is left from another save.",
               "delete the index: the names of the shards are enough");
}

Checkpoint open_shards(const Location& folder, ShardIndex index, const Sidecar& sidecar, bool is_whole) {
  Checkpoint checkpoint{.location = folder, .provenance = sidecar.model, .has_checksums = true};
  const std::vector<std::string> names(index.shards.begin(), index.shards.end());
  std::vector<Shard> shards(names.size());
  TensorQuota quota;
  std::mutex counting;
  parallel_for(names.size(), requests_in_flight(folder), [&](std::size_t i) {
    shards[i] = read_shard(folder, names[i], sidecar);
    const std::scoped_lock lock(counting);
    naming(folder.shown(), [&] {
      for (const TensorEntry& entry : shards[i].entries) quota.add(entry.name);
    });
  });
  bind_to_records(folder, sidecar, is_whole, names, shards);
  if (shards.front().record == nullptr &&
      (is_whole ? !recorded_shards(sidecar).empty() : sidecar.find(names.front()) != nullptr))
    checkpoint.notes.emplace_back(
        "another tool has saved the weights anew, so the recorded checksums do not apply");
  std::vector<Place> places;
  for (const Shard& shard : shards) {
    add_places(shard, places);
    checkpoint.has_checksums = checkpoint.has_checksums && shard.record != nullptr;
  }
  // A merge sort makes use of the runs that are in order already.
  std::ranges::stable_sort(places, natural_less, &Place::name);
  std::ranges::stable_sort(index.tensors, natural_less,
                           [](const auto& tensor) { return std::string_view(tensor.first); });
  places.erase(std::unique(places.begin(), places.end(), is_repeated), places.end());
  checkpoint.maker = shards.front().maker;
  checkpoint.unstored = unstored_of(index, places);
  if (!checkpoint.unstored.empty())
    checkpoint.notes.push_back("its index lists tensors that no shard holds: " +
                               listed(checkpoint.unstored, 3));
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
  const std::optional<Entry> before = file.store->traits().is_remote ? std::nullopt : file.stat();
  Checkpoint checkpoint = open_shards(folder, {{file.name()}}, sidecar_for(folder, file.name()), false);
  // Until a first write to a bucket is committed, the file and its sidecar may be from rival attempts.
  if (checkpoint.has_checksums && !file.store->traits().renames &&
      flag_of({file, Destination::Kind::kFile}) == Flagged::kUnfinished)
    throw advise(invalid("{} is unfinished", file.shown()), "a save was interrupted, or is still running.");
  if (before) checkpoint.witnesses.push_back({file.path, before->version});
  checkpoint.location = file;
  return checkpoint;
}

Checkpoint open_folder(const Location& folder) {
  std::vector<std::string> files;
  std::vector<std::string> indexes;
  std::map<std::string, std::uint64_t> versions;
  for (const Entry& entry : folder.list()) {
    if (entry.is_folder || entry.name.starts_with('.') || !is_weights_file(entry.name)) continue;
    (entry.name.ends_with(kSuffix) ? files : indexes).push_back(entry.name);
    versions[entry.name] = entry.version;
  }
  // These are tried in the order that transformers uses.
  const bool is_single = std::ranges::binary_search(files, kSingleFile);
  const bool has_index =
      !is_single && (indexes.size() == 1 || std::ranges::binary_search(indexes, kIndexFile));
  if (files.empty() && !has_index) throw invalid("{} holds no safetensors file", folder.shown());
  const Sidecar sidecar = has_index ? read_sidecar(folder / kSidecarFile)
                                    : sidecar_for(folder, is_single ? kSingleFile : files.front());

  Checkpoint checkpoint;
  std::set<std::string, std::less<>> shards;
  try {
    ShardIndex index;
    if (has_index) {
      const Location file = folder / (indexes.size() == 1 ? indexes.front() : kIndexFile);
      index = read_index(file);
      require_current(file, index, files);
    } else if (is_single) {
      index.shards = {kSingleFile};
    } else {
      index.shards = shards_by_name(folder, files);
    }
    shards = index.shards;
    checkpoint = open_shards(folder, std::move(index), sidecar, true);
  } catch (const Error& error) {
    // Only the shards tell whether the index may differ from its record, but an index that differs explains
    // the error.
    const bool is_bad = error.kind() == Error::Kind::kDamaged || error.kind() == Error::Kind::kInvalid;
    if (is_bad && has_recorded_shard(folder, sidecar)) require_recorded_index(folder, sidecar);
    throw;
  }
  if (checkpoint.has_checksums) require_recorded_index(folder, sidecar);
  for (const std::string& shard : shards) {
    if (shard.find('/') != std::string::npos) checkpoint.nested_shards.push_back(folder / shard);
  }
  // A replacement in place removes the sidecar first and brings the new one last.
  if (!checkpoint.has_checksums && is_flagged(folder)) throw changed_while_read(folder.path);
  // The sidecar and the shards are opened one after the other, and the folder may be replaced between two. A
  // bucket's listing binds the sidecar to its shard.
  const bool may_mix = shards.size() > 1 || !folder.store->traits().is_remote;
  if (const auto first = versions.find(*shards.begin()); may_mix && first != versions.end())
    checkpoint.witnesses.push_back({(folder / first->first).path, first->second});
  for (const auto& [name, record] : sidecar.files) {
    if (stays_inside(name) && (!is_weights_file(name) || is_model_file(name)) &&
        !name.starts_with(std::string(kCarriedFolder) + "/"))
      checkpoint.editable_files[name] = verified_file(folder / name, record);
  }

  const bool is_adapter = shards.contains(kAdapterFile);
  std::erase_if(files, [&](const std::string& file) { return shards.contains(file); });
  if (!files.empty())
    checkpoint.notes.push_back("not read, since they are not part of the model: " + listed(files));
  checkpoint.files = find_model_files(folder);
  if (checkpoint.files.contains(kConfigFile) && !is_adapter) {
    checkpoint.format = Checkpoint::Format::kHuggingFace;
    if ((folder / kAdapterConfigFile).is_file()) {
      checkpoint.notes.emplace_back(
          "the PEFT adapter beside this model is not merged unless --adapter names it");
    }
  } else {
    checkpoint.files.merge(carried_files(folder, sidecar, checkpoint.notes));
  }
  return checkpoint;
}

}  // namespace tensorferry::safetensors
