#include "format/orbax/writer.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/parallel.h"
#include "core/text.h"
#include "format/limits.h"
#include "format/ocdbt/database.h"
#include "format/orbax/chunk_checksums.h"
#include "format/orbax/names.h"
#include "format/orbax/tree_metadata.h"
#include "format/tiling.h"
#include "format/zarr/array.h"
#include "format/zarr/chunk_encoder.h"
#include "view/lower.h"

namespace tensorferry::orbax {
namespace {

constexpr std::int64_t kDataFileBytes = 2 * kGiB;
constexpr std::int64_t kStripes = 4;
constexpr std::int64_t kStripeFromBytes = 32 * kMiB;
// The engine's plan for a unit takes about a KiB for each chunk, however small that is.
constexpr std::int64_t kMostPackedChunks = 2048;

// A unit is a pack of chunks that are stored one after the other. Its buffer has space for them encoded, and
// after that for their raw bytes unless those are encoded where they are.
class StepWriter final : public SharedWriter {
 public:
  StepWriter(const Tree& tree, const Store::Traits& traits, const OrbaxOptions& options, Placement placement,
             const ChunkOwnership& ownership)
      : SharedWriter(traits),
        options_(options),
        placement_(std::move(placement)),
        encoder_(options.zarr, compression_in(traits, options)),
        rank_(ownership.rank),
        ranks_(ownership.size) {
    add_item(placement_.item, tree, ownership);
    for (const ItemTree& other : placement_.other_trees) add_item(other.name, other.tree, ownership);
    assign_files();
  }

  [[nodiscard]] Unit unit(std::int64_t number) const override {
    const Pack& pack = packs_[number];
    Unit unit{.bytes = encoder_.works_in_place() ? 0 : padded(pack.bound)};
    for (std::int64_t chunk = pack.first_chunk; chunk < pack.first_chunk + pack.chunks; ++chunk) {
      const std::size_t index = array_of(chunk);
      const Array& array = arrays_[index];
      unit.segments.push_back(
          {index, array.tiles.box(chunk - array.first_chunk), array.tiles.cell, unit.bytes});
      unit.bytes += encoder_.works_in_place() ? encoder_.bound(array.chunk_bytes) : array.chunk_bytes;
    }
    unit.bytes = padded(unit.bytes);
    return unit;
  }

  Bytes encode(std::int64_t number, MutableBytes buffer) override {
    auto word = words(number).begin();
    std::int64_t end = 0;
    for (const Segment& segment : unit(number).segments) {
      const std::int64_t raw = arrays_[segment.tensor].chunk_bytes;
      const std::int64_t length =
          encoder_.encode(buffer.subspan(segment.offset, raw), tensors()[segment.tensor].dtype(),
                          buffer.subspan(end, encoder_.bound(raw)));
      *word++ = static_cast<std::uint32_t>(length);
      *word++ = encoder_.checksum(buffer.subspan(end, length));
      end += length;
    }
    std::ranges::fill(buffer.subspan(end, padded(end) - end), std::byte{0});
    return buffer.first(padded(end));
  }

  [[nodiscard]] std::string records() const override {
    // Only the store knows where a file ends that was appended to, perhaps by several attempts.
    std::vector<std::int64_t> sizes;
    for (const PartedFile& file : files())
      sizes.push_back(file.appends() ? staging().place_of(file.name()).stat().value_or(Entry()).size
                                     : file.size());
    std::string bytes;
    for (std::int64_t number = 0; number < unit_count(); ++number) {
      const Pack& pack = packs_[number];
      const Place& where = place(number);
      std::size_t file = files().size() + number;
      std::int64_t file_size = where.length;
      if (where.object != nullptr) {
        file = where.object->number;
        file_size = where.object->size;
      } else if (where.file != nullptr) {
        file = pack.file;
        file_size = sizes[file];
      }
      std::int64_t offset = where.offset;
      for (std::int64_t i = 0; i < pack.chunks; ++i) {
        const std::uint32_t* word = &words_[pack.first_word + kWords * i];
        const Record record{static_cast<std::uint32_t>(pack.first_chunk + i),
                            word[1],
                            {among_all(file), offset, word[0]},
                            file_size};
        bytes.append(reinterpret_cast<const char*>(&record), sizeof record);
        offset += record.where.length;
      }
    }
    return bytes;
  }

  void add_records(const std::string& bytes) override {
    for (std::size_t at = 0; at < bytes.size(); at += sizeof(Record))
      std::memcpy(&records_.emplace_back(), &bytes[at], sizeof(Record));
  }

  void finish(Sidecar sidecar) override {
    sidecar.id = staging().id();
    finish_files();
    add_records(records());
    std::ranges::sort(records_, {}, &Record::chunk);
    if (placement_.orbax_tree_files) {
      write_metadata(0, sidecar);
      return staging().put(kSidecarFile, encode_sidecar(sidecar));
    }
    const std::vector<std::string> folders = write_step(placement_, staging(), sidecar);
    // Each item lists the step's files, and the first also lists the others' sidecars.
    std::vector<Sidecar> sidecars;
    for (const ItemTree& other : placement_.other_trees) {
      Sidecar& own = sidecars.emplace_back(Sidecar{.model = other.provenance, .id = sidecar.id});
      std::ranges::copy_if(sidecar.files, std::inserter(own.files, own.files.end()),
                           [](const auto& file) { return file.first.starts_with(kInStep); });
    }
    sidecars.insert(sidecars.begin(), std::move(sidecar));
    for (std::size_t item = 0; item < items_.size(); ++item) write_metadata(item, sidecars[item]);
    for (std::size_t item = 1; item < items_.size(); ++item) {
      // Without this, a later item would pass for the step's only tree if the first lost its metadata.
      sidecars[item].files[name_in_step(0, kTreeFile)] = sidecars.front().files.at(kTreeFile);
      const std::string text = encode_sidecar(sidecars[item]);
      staging().put(items_[item].prefix + kSidecarFile, text);
      sidecars.front().record(name_in_step(item, kSidecarFile), text);
    }
    staging().put(items_.front().prefix + kSidecarFile, encode_sidecar(sidecars.front()));
    for (const std::string& folder : folders)
      staging().put(fmt::format("{}{}/{}", placement_.step_prefix(), folder, kCommitMarker), "");
    staging().put(placement_.step_prefix() + kCommitMarker, "");
  }

 private:
  // Each chunk has two words: its encoded length, and its checksum.
  static constexpr std::int64_t kWords = 2;

  struct TreeItem {
    std::string name;
    std::string prefix;  // the prefix of its files, below the staging root
    const Tree* tree;
    std::vector<std::size_t> arrays;  // in the order of the tree
    ocdbt::Totals totals;
  };

  struct Array {
    const Path* path;
    std::size_t item;
    Grid tiles;
    std::int64_t chunk_bytes;
    std::int64_t first_chunk;  // an index into the chunks of all arrays
  };

  struct Pack {
    std::size_t item;
    std::int64_t first_chunk;
    std::size_t first_word;
    std::int64_t chunks = 0;
    std::int64_t bound = 0;
    std::size_t file = 0;
  };

  struct Record {
    std::uint32_t chunk;
    std::uint32_t crc;
    ocdbt::Reference where;
    std::int64_t file_size;
  };

  void add_item(const std::string& name, const Tree& tree, const ChunkOwnership& ownership) {
    require_distinct_names(tree, options_.ocdbt);
    std::size_t first_leaf = 0;
    for (const TreeItem& item : items_) first_leaf += item.tree->size();
    items_.push_back({name, placement_.step_prefix() + (name.empty() ? "" : name + "/"), &tree});
    std::vector<std::size_t> array_of_leaf(tree.size());
    for (const bool small : {false, true}) {
      for (std::size_t i = 0; i < tree.size(); ++i) {
        if (!tree[i].tensor || (tree[i].tensor.bytes() < kSmallBytes) != small) continue;
        array_of_leaf[i] = arrays_.size();
        add_array(tree[i], ownership.owned.empty() ? nullptr : &ownership.owned[first_leaf + i]);
      }
    }
    for (std::size_t i = 0; i < tree.size(); ++i) {
      if (tree[i].tensor) items_.back().arrays.push_back(array_of_leaf[i]);
    }
  }

  // Adds an array to the last item.
  void add_array(const Leaf& leaf, const std::vector<bool>* owned) {
    const std::size_t item = items_.size() - 1;
    Leaf named = leaf;
    if (item > 0) named.path.insert(named.path.begin(), {items_.back().name});
    add_tensor(named);
    const Grid tiles = owned != nullptr ? source_of(leaf.tensor).grid() : tiles_for(leaf.tensor);
    if (tiles.size() > zarr::kMaxChunks)
      throw invalid("{} would have more than the limit of {}", printable(leaf.path),
                    counted(zarr::kMaxChunks, "chunk"));
    if (options_.ocdbt) items_.back().totals.keys.add(tiles.size() + 1);
    const std::int64_t bytes = volume(tiles.cell) * size_of(leaf.tensor.dtype());
    arrays_.push_back({&leaf.path, item, tiles, bytes, chunk_count_});
    chunk_count_ += tiles.size();
    for (std::int64_t tile = 0, count = tiles.size(); tile < count; ++tile) {
      if (owned != nullptr && !(*owned)[tile]) continue;
      const std::int64_t chunk = arrays_.back().first_chunk + tile;
      const bool follows = !packs_.empty() && packs_.back().item == item &&
                           packs_.back().first_chunk + packs_.back().chunks == chunk;
      const std::int64_t held =
          follows && packs_.back().chunks < kMostPackedChunks ? packs_.back().bound : kMaxUnitBytes;
      const std::int64_t wanted = bytes < kSmallBytes ? kPackBytes : 0;
      // A pack across two large arrays would tie their reads together, until they fit in no batch.
      const bool starts_large = tile == 0 && leaf.tensor.bytes() > wanted;
      if (!options_.ocdbt || starts_large || held >= wanted || held + bytes > kMaxUnitBytes * 2 / 5)
        packs_.push_back({item, chunk, words_.size()});
      words_.resize(words_.size() + kWords);
      ++packs_.back().chunks;
      packs_.back().bound += encoder_.bound(bytes);
    }
  }

  // Assigns packs to several files in turn, since the kernel serializes some writes to one file. Where parts
  // have a minimum size, the packs are streamed into large objects.
  void assign_files() {
    if (options_.ocdbt && traits().min_part_bytes > 0) stream_units();
    std::int64_t held = 0;
    std::size_t first_file = 0;
    std::size_t turn = 0;
    std::size_t item = 0;
    for (Pack& pack : packs_) {
      if (!options_.ocdbt || streams()) {
        add_unit(nullptr, 0);
        continue;
      }
      if (held >= kStripes * kDataFileBytes || pack.item != item) {
        item = pack.item;
        first_file = files().size();
        held = 0;
        turn = 0;
      }
      pack.file = first_file + (held < kStripeFromBytes ? 0 : turn++ % kStripes);
      held += pack.bound;
      if (pack.file == files().size()) add_file({});
      add_unit(&files()[pack.file], encoder_.has_fixed_size() ? padded(pack.bound) : 0);
    }
  }

  // Returns the number of one of this process's files among those of all processes.
  [[nodiscard]] std::size_t among_all(std::size_t file) const { return file * ranks_ + rank_; }

  [[nodiscard]] std::string data_file(std::size_t item, std::size_t file) const {
    return items_[item].prefix + ocdbt::data_file(staging(), among_all(file));
  }

  std::vector<Entry> name_files() override {
    for (const Pack& pack : packs_) {
      if (pack.file < files().size() && files()[pack.file].name().empty())
        files()[pack.file].set_name(data_file(pack.item, pack.file));
    }
    std::vector<Entry> folders;
    for (const Array& array : options_.ocdbt ? std::span<const Array>() : arrays_) {
      const std::string& prefix = items_[array.item].prefix;
      if (const std::string name = stored_name(*array.path); !name.empty()) {
        folders.push_back({prefix + name + "/"});
        continue;
      }
      // A tree that is one array has its chunks in the item's own folder.
      for (std::int64_t tile = 0; tile < array.tiles.size(); ++tile)
        folders.push_back({prefix + chunk_key(array.first_chunk + tile) + "/"});
    }
    return folders;
  }

  [[nodiscard]] std::string name_in_step(std::size_t item, const char* file) const {
    return fmt::format("{}{}/{}", kInStep, items_[item].name, file);
  }

  // Pads a large pack to a multiple of the page size, so that it can go straight to the disk.
  [[nodiscard]] std::int64_t padded(std::int64_t bytes) const {
    return options_.ocdbt && !streams() && bytes >= kSmallBytes ? round_up(bytes, kPageBytes) : bytes;
  }

  [[nodiscard]] std::size_t array_of(std::int64_t chunk) const {
    return std::ranges::upper_bound(arrays_, chunk, {}, &Array::first_chunk) - arrays_.begin() - 1;
  }

  [[nodiscard]] zarr::Metadata metadata_of(std::size_t array) const {
    return encoder_.metadata(tensors()[array].dtype(), arrays_[array].tiles);
  }

  [[nodiscard]] std::string metadata_key(std::size_t array) const {
    return zarr::key_of(stored_name(*arrays_[array].path), zarr::metadata_name(options_.zarr));
  }

  [[nodiscard]] std::string chunk_key(std::int64_t chunk) const {
    const std::size_t index = array_of(chunk);
    const Array& array = arrays_[index];
    return zarr::key_of(stored_name(*array.path),
                        zarr::chunk_key(metadata_of(index), array.tiles.position(chunk - array.first_chunk)));
  }

  [[nodiscard]] std::span<std::uint32_t> words(std::int64_t number) override {
    return std::span(words_).subspan(packs_[number].first_word, kWords * packs_[number].chunks);
  }

  [[nodiscard]] std::string own_file(std::int64_t number) const override {
    const Pack& pack = packs_[number];
    return options_.ocdbt ? data_file(pack.item, files().size() + number)
                          : items_[pack.item].prefix + chunk_key(pack.first_chunk);
  }

  [[nodiscard]] std::size_t folder_of(std::int64_t number) const override { return packs_[number].item; }

  [[nodiscard]] std::string object_name(std::size_t item, std::uint64_t object) const override {
    return data_file(item, object);
  }

  // Returns the records of an array's chunks, once they are sorted.
  [[nodiscard]] std::span<const Record> records_of(const Array& array) const {
    const auto from = [&](std::int64_t chunk) {
      return std::ranges::lower_bound(records_, chunk, {}, &Record::chunk);
    };
    return {from(array.first_chunk), from(array.first_chunk + array.tiles.size())};
  }

  // Writes all of an item but its chunks, its sidecar and its marker, and records it in `sidecar`.
  void write_metadata(std::size_t item, Sidecar& sidecar) {
    options_.ocdbt ? write_index(item, sidecar) : write_array_metadata(items_[item], sidecar);
    for (const std::size_t index : items_[item].arrays) {
      const Array& array = arrays_[index];
      zarr::Checksums crcs(array.tiles.size());
      for (const Record& record : records_of(array)) crcs[record.chunk - array.first_chunk] = record.crc;
      append_checksums(sidecar.chunks, zarr::encode_metadata(metadata_of(index)), crcs);
    }
    std::map<std::string, std::string> files =
        encode_tree(*items_[item].tree, options_.zarr == 3, options_.ocdbt);
    if (placement_.orbax_tree_files) {
      std::erase_if(files, [](const auto& file) { return file.first != kStringsFile; });
      files.merge(placement_.orbax_tree_files());
    }
    for (const auto& [name, content] : files) {
      require_within(kMaxTreeFileBytes, name, content);
      sidecar.record(name, content);
      staging().put(items_[item].prefix + name, content);
    }
  }

  // Adds the keys of `arrays` to the index, in their order.
  void index_arrays(std::span<const std::size_t> arrays, ocdbt::IndexWriter& index) const {
    struct Value {
      std::string key;
      const Record* chunk;  // null for the array's metadata
      std::size_t array;
    };
    std::vector<Value> values;
    for (const std::size_t number : arrays) {
      const Array& array = arrays_[number];
      const std::string name = stored_name(*array.path);
      const zarr::Metadata metadata = metadata_of(number);
      values.push_back({metadata_key(number), nullptr, number});
      for (const Record& record : records_of(array)) {
        const Shape position = array.tiles.position(record.chunk - array.first_chunk);
        values.push_back({zarr::key_of(name, zarr::chunk_key(metadata, position)), &record});
      }
    }
    std::ranges::sort(values, {}, &Value::key);
    for (Value& value : values) {
      if (value.chunk != nullptr) {
        index.add(std::move(value.key), value.chunk->where);
      } else {
        // The metadata is stored inline, where the node's checksum covers it.
        index.add(std::move(value.key), zarr::encode_metadata(metadata_of(value.array)));
      }
    }
  }

  // Only one array's keys are held at a time, unless the names of others lie inside its folder.
  void write_index(std::size_t item, Sidecar& sidecar) {
    std::map<std::string, std::size_t> by_prefix;
    std::map<std::size_t, std::int64_t> file_sizes;
    for (const std::size_t array : items_[item].arrays) {
      by_prefix[zarr::key_of(stored_name(*arrays_[array].path), "")] = array;
      for (const Record& record : records_of(arrays_[array]))
        file_sizes[record.where.file] = record.file_size;
    }
    for (const auto& [file, size] : file_sizes) sidecar.files[ocdbt::data_file(staging(), file)] = {size};
    ocdbt::IndexWriter index(staging(), items_[item].prefix);
    for (auto next = by_prefix.begin(); next != by_prefix.end();) {
      std::vector<std::size_t> arrays;
      for (const std::string& prefix = next->first;
           next != by_prefix.end() && next->first.starts_with(prefix); ++next)
        arrays.push_back(next->second);
      index_arrays(arrays, index);
    }
    // Only sizes are recorded. These files end in their own CRC-32C, so a checksum of the entire file would
    // be the same for any content.
    for (const auto& [name, size] : index.finish()) sidecar.files[name] = {size};
  }

  void write_array_metadata(const TreeItem& item, Sidecar& sidecar) {
    std::mutex recording;
    parallel_for(item.arrays.size(), traits().concurrency, [&](std::size_t i) {
      const std::size_t array = item.arrays[i];
      const std::string content = zarr::encode_metadata(metadata_of(array));
      staging().put(item.prefix + metadata_key(array), content);
      const std::scoped_lock lock(recording);
      sidecar.record(metadata_key(array), content);
    });
  }

  OrbaxOptions options_;
  Placement placement_;
  zarr::ChunkEncoder encoder_;
  int rank_;
  int ranks_;
  std::vector<TreeItem> items_;  // the first completes the step
  std::vector<Array> arrays_;
  std::vector<Pack> packs_;
  std::int64_t chunk_count_ = 0;
  std::vector<std::uint32_t> words_;  // of this process's chunks
  std::vector<Record> records_;
};

}  // namespace

Compression compression_in(const Store::Traits& traits, const OrbaxOptions& options) {
  if (options.compression != Compression::kAuto) return options.compression;
  return traits.is_remote ? Compression::kPlanes : Compression::kNone;
}

bool needs_orbax(const OrbaxOptions& options) {
  return options != OrbaxOptions() && options != OrbaxOptions{Compression::kNone};
}

std::unique_ptr<SharedWriter> make_writer(const Tree& tree, const Store::Traits& traits,
                                          const OrbaxOptions& options, Placement placement,
                                          const ChunkOwnership& ownership) {
  if (options.zarr != 2 && options.zarr != 3)
    throw invalid("the zarr version is 2 or 3, not {}", options.zarr);
  return std::make_unique<StepWriter>(tree, traits, options, std::move(placement), ownership);
}

}  // namespace tensorferry::orbax
