#include "format/orbax/writer.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/parallel.h"
#include "core/text.h"
#include "format/ocdbt/database.h"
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

// A unit is a pack of chunks that are stored one after the other. Its buffer has room for them encoded, and
// after that for their raw bytes unless those are encoded where they are.
class ItemWriter final : public SharedWriter {
 public:
  ItemWriter(const Tree& tree, const Store::Traits& traits, const OrbaxOptions& options, Placement placement,
             const Share& share)
      : SharedWriter(traits),
        tree_(tree),
        options_(options),
        placement_(std::move(placement)),
        encoder_(options.zarr, options.compression),
        rank_(share.rank),
        ranks_(share.size) {
    for (const bool small : {false, true}) {
      for (std::size_t i = 0; i < tree.size(); ++i) {
        if (!tree[i].tensor || (tree[i].tensor.bytes() < kSmallBytes) != small) continue;
        add_array(tree[i], share.owned.empty() ? nullptr : &share.owned[i]);
      }
    }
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
    std::int64_t chunk = packs_[number].first_chunk;
    std::int64_t end = 0;
    for (const Segment& segment : unit(number).segments) {
      const std::int64_t raw = arrays_[segment.tensor].chunk_bytes;
      const std::int64_t length =
          encoder_.encode(buffer.subspan(segment.offset, raw), tensors()[segment.tensor].dtype(),
                          buffer.subspan(end, encoder_.bound(raw)));
      lengths_[chunk++] = static_cast<std::uint32_t>(length);
      end += length;
    }
    std::ranges::fill(buffer.subspan(end, padded(end) - end), std::byte{0});
    return buffer.first(padded(end));
  }

  [[nodiscard]] std::string records() const override {
    std::string bytes;
    for (std::int64_t number = 0; options_.ocdbt && number < unit_count(); ++number) {
      const Pack& pack = packs_[number];
      const std::size_t file = place(number).file != nullptr ? pack.file : files().size() + number;
      std::int64_t offset = place(number).offset;
      for (std::int64_t chunk = pack.first_chunk; chunk < pack.first_chunk + pack.chunks;
           offset += lengths_[chunk++]) {
        const Record record{chunk, {among_all(file), offset, lengths_[chunk]}};
        bytes.append(reinterpret_cast<const char*>(&record), sizeof record);
      }
    }
    return bytes;
  }

  void add_records(const std::string& bytes) override {
    for (std::size_t at = 0; at < bytes.size(); at += sizeof(Record))
      std::memcpy(&records_.emplace_back(), &bytes[at], sizeof(Record));
  }

  void finish(Sidecar sidecar) override {
    finish_files();
    if (options_.ocdbt) {
      write_index();
    } else {
      write_array_metadata(sidecar);
    }
    const std::string item = placement_.item_prefix();
    for (const auto& [name, content] : encode_tree(tree_, options_.zarr == 3, options_.ocdbt)) {
      sidecar.record(name, content);
      staging().put(item + name, content);
    }
    write_step(placement_.content, placement_.item, staging(), placement_.step_prefix(), sidecar);
    staging().put(item + kSidecarFile, encode_sidecar(sidecar));
    if (!placement_.item.empty()) staging().put(item + kCommitMarker, "");
    staging().put(placement_.step_prefix() + kCommitMarker, "");
  }

 private:
  struct Array {
    const Path* path;
    Grid tiles;
    std::int64_t chunk_bytes;
    std::int64_t first_chunk;  // counting through all arrays
  };

  struct Pack {
    std::int64_t first_chunk;
    std::int64_t chunks = 0;
    std::int64_t bound = 0;
    std::size_t file = 0;
  };

  struct Record {
    std::int64_t chunk;
    ocdbt::Reference where;
  };

  void add_array(const Leaf& leaf, const std::vector<bool>* owned) {
    add_tensor(leaf);
    const Grid tiles = owned != nullptr ? source_of(leaf.tensor).grid() : tiles_for(leaf.tensor);
    if (tiles.size() > zarr::kMaxChunks)
      throw invalid("{} would have more than the limit of {}", printable(leaf.path),
                    counted(zarr::kMaxChunks, "chunk"));
    if (options_.ocdbt) totals_.keys.add(tiles.size() + 1);
    const std::int64_t bytes = volume(tiles.cell) * size_of(leaf.tensor.dtype());
    arrays_.push_back({&leaf.path, tiles, bytes, std::ssize(lengths_)});
    for (std::int64_t tile = 0, count = tiles.size(); tile < count; ++tile) {
      const std::int64_t chunk = std::ssize(lengths_);
      lengths_.push_back(0);
      if (owned != nullptr && !(*owned)[tile]) continue;
      const bool follows = !packs_.empty() && packs_.back().first_chunk + packs_.back().chunks == chunk;
      const std::int64_t held = follows ? packs_.back().bound : kMaxUnitBytes;
      const std::int64_t wanted = std::max(traits().min_part_bytes, bytes < kSmallBytes ? kPackBytes : 0);
      // A pack across two large arrays would tie their reads together, until they fit in no batch.
      const bool starts_large = tile == 0 && leaf.tensor.bytes() > wanted;
      if (!options_.ocdbt || starts_large || held >= wanted || held + bytes > kMaxUnitBytes * 2 / 5)
        packs_.push_back({chunk});
      ++packs_.back().chunks;
      packs_.back().bound += encoder_.bound(bytes);
    }
  }

  // Packs go round several files, since the kernel takes some writes to one file one at a time. Where parts
  // have a least size, each pack is a file of its own.
  void assign_files() {
    std::int64_t held = 0;
    std::size_t first_file = 0;
    std::size_t turn = 0;
    for (Pack& pack : packs_) {
      if (!options_.ocdbt || traits().min_part_bytes > 0) {
        add_unit(nullptr, 0);
        continue;
      }
      if (held >= kStripes * kDataFileBytes) {
        first_file = files().size();
        held = 0;
        turn = 0;
      }
      pack.file = first_file + (held < kStripeFromBytes ? 0 : turn++ % kStripes);
      held += pack.bound;
      if (pack.file == files().size()) add_file(data_file(pack.file));
      add_unit(&files()[pack.file], encoder_.has_fixed_size() ? padded(pack.bound) : 0);
    }
  }

  // The number of one of this process's files among those of all processes.
  [[nodiscard]] std::size_t among_all(std::size_t file) const { return file * ranks_ + rank_; }

  [[nodiscard]] std::string data_file(std::size_t file) const {
    return placement_.item_prefix() + ocdbt::IndexWriter::data_file(among_all(file));
  }

  // Large packs are whole pages, so that each can go straight to the disk.
  [[nodiscard]] std::int64_t padded(std::int64_t bytes) const {
    return options_.ocdbt && bytes >= kSmallBytes ? round_up(bytes, kPageBytes) : bytes;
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
    return std::span(lengths_).subspan(packs_[number].first_chunk, packs_[number].chunks);
  }

  [[nodiscard]] std::string own_file(std::int64_t number) const override {
    return options_.ocdbt ? data_file(files().size() + number)
                          : placement_.item_prefix() + chunk_key(packs_[number].first_chunk);
  }

  void write_index() {
    struct Value {
      std::string key;
      std::optional<ocdbt::Reference> chunk;
      std::size_t array;
    };
    std::vector<Value> values;
    values.reserve(arrays_.size() + lengths_.size());
    for (std::size_t array = 0; array < arrays_.size(); ++array)
      values.push_back({metadata_key(array), {}, array});
    add_records(records());
    for (const Record& record : records_) values.push_back({chunk_key(record.chunk), record.where});
    std::ranges::sort(values, {}, &Value::key);
    ocdbt::IndexWriter index(staging(), placement_.item_prefix());
    for (Value& value : values) {
      if (value.chunk) {
        index.add(std::move(value.key), *value.chunk);
      } else {
        // Inline, where the node's checksum covers it.
        index.add(std::move(value.key), zarr::encode_metadata(metadata_of(value.array)));
      }
    }
    index.finish();
  }

  void write_array_metadata(Sidecar& sidecar) {
    std::mutex recording;
    parallel_for(arrays_.size(), writers(), [&](std::size_t array) {
      const std::string content = zarr::encode_metadata(metadata_of(array));
      staging().put(placement_.item_prefix() + metadata_key(array), content);
      const std::scoped_lock lock(recording);
      sidecar.record(metadata_key(array), content);
    });
  }

  const Tree& tree_;
  OrbaxOptions options_;
  Placement placement_;
  zarr::ChunkEncoder encoder_;
  int rank_;
  int ranks_;
  ocdbt::Totals totals_;
  std::vector<Array> arrays_;
  std::vector<Pack> packs_;
  std::vector<std::uint32_t> lengths_;  // of each chunk, encoded
  std::vector<Record> records_;
};

}  // namespace

std::unique_ptr<SharedWriter> make_writer(const Tree& tree, const Store::Traits& traits,
                                          const OrbaxOptions& options, const Placement& placement,
                                          const Share& share) {
  if (options.zarr != 2 && options.zarr != 3)
    throw invalid("the zarr version is 2 or 3, not {}", options.zarr);
  require_distinct_names(tree, options.ocdbt);
  return std::make_unique<ItemWriter>(tree, traits, options, placement, share);
}

}  // namespace tensorferry::orbax
