#include "format/zarr/array.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include "core/error.h"
#include "core/memory_source.h"
#include "core/text.h"
#include "format/stream.h"
#include "format/zarr/blosc.h"

namespace tensorferry::zarr {
namespace {

// The offset and the length of a chunk in its shard.
using IndexEntry = std::array<std::uint64_t, 2>;
constexpr std::int64_t kEntryBytes = sizeof(IndexEntry);
constexpr std::int64_t kMostKeptIndexBytes = 16 * kMiB;

Source::Access access_of(const Metadata& metadata) {
  if (metadata.is_compressed()) return Source::Access::kCompressed;
  return metadata.crc ? Source::Access::kChecksummed : Source::Access::kRandom;
}

class Array final : public Source {
 public:
  Array(std::shared_ptr<const KeyValues> values, std::string name, Metadata metadata, bool complete,
        Checksums crcs, bool is_intact)
      : Source(std::move(name), metadata.dtype, metadata.chunks, access_of(metadata)),
        values_(std::move(values)),
        metadata_(std::move(metadata)),
        complete_(complete),
        is_intact_(is_intact),
        crcs_(std::move(crcs)) {}

  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t chunk) const override {
    const std::optional<Extent> value = find(chunk);
    if (value) {
      OpenFile file = value->file->open();
      const std::optional<Extent> stored = metadata_.sharded ? find_in_shard(*value, file, chunk) : value;
      if (stored) return decode(*stored, std::move(file), crcs_.empty() ? std::nullopt : crcs_[chunk]);
    }
    const bool is_zero = metadata_.fill == decltype(metadata_.fill){};
    return repeat_reader(Bytes(metadata_.fill).first(is_zero ? 0 : size_of(dtype())));
  }

  [[nodiscard]] bool is_remote() const override { return values_->is_remote(); }

  void locate(std::int64_t chunk, std::int64_t offset, std::int64_t length,
              std::vector<Extent>& out) const override {
    std::optional<Extent> stored = find(chunk);
    if (!stored || !stored->file->is_remote()) return;
    if (metadata_.sharded && chunks_in_shard() == 1 && access() != Access::kRandom) {
      // The chunk is all that the shard holds besides its index, so the two can share a request.
      const Extent index = index_of(*stored);
      out.push_back(index);
      stored->offset += metadata_.index_first ? index.length : 0;
      stored->length -= index.length;
    } else if (metadata_.sharded) {
      stored = keep_index(*stored, chunk) ? find_in_shard(*stored, nullptr, chunk) : std::nullopt;
    }
    if (!stored) return;
    require_length(*stored);
    out.push_back(access() == Access::kRandom ? Extent{stored->file, stored->offset + offset, length}
                                              : *stored);
  }

  [[nodiscard]] bool has(std::int64_t chunk) const override { return lookup(chunk).has_value(); }

  [[nodiscard]] std::int64_t survey() const override {
    if (is_intact_) return 0;
    std::int64_t filled = 0;
    for (std::int64_t chunk = 0, count = grid().size(); chunk < count; ++chunk) {
      const std::optional<Extent> value = find(chunk);
      if (value && !metadata_.sharded) require_length(*value);
      filled += value ? 0 : 1;
    }
    return filled;
  }

 private:
  // Returns the key of the stored value that is the chunk, or of the shard that holds it.
  [[nodiscard]] std::string value_key(std::int64_t chunk) const {
    Shape position = grid().position(chunk);
    for (std::size_t axis = 0; metadata_.sharded && axis < position.size(); ++axis)
      position[axis] /= metadata_.shard[axis] / grid().cell[axis];
    return key_of(name(), chunk_key(metadata_, position));
  }

  // Ignores a value in the place of a chunk that the save did not store, since it is from another save.
  [[nodiscard]] std::optional<Extent> lookup(std::int64_t chunk) const {
    return crcs_.empty() || crcs_[chunk] ? values_->find(value_key(chunk)) : std::nullopt;
  }

  [[nodiscard]] std::optional<Extent> find(std::int64_t chunk) const {
    std::optional<Extent> value = lookup(chunk);
    if (!value && complete_)
      throw advise(damaged("the chunk {} is missing", printable(value_key(chunk))),
                   "a copy or download did not finish.");
    if (value) value->require();
    return value;
  }

  [[nodiscard]] std::int64_t chunks_in_shard() const { return Grid{metadata_.shard, grid().cell}.size(); }

  [[nodiscard]] std::int64_t shard_number(std::int64_t chunk) const {
    return Grid{grid().shape, metadata_.shard}.number_at(grid().box(chunk).origin);
  }

  [[nodiscard]] Extent index_of(const Extent& shard) const {
    const std::int64_t length = chunks_in_shard() * kEntryBytes + (metadata_.index_crc ? 4 : 0);
    if (length > shard.length)
      throw damaged("{}: a shard is too short for its index", shard.file->location().shown());
    return {shard.file, shard.offset + (metadata_.index_first ? 0 : shard.length - length), length};
  }

  // Reads the entries of a shard's index from `first` on.
  void read_index(const Extent& shard, const OpenFile& file, bool verifies, std::int64_t first,
                  std::span<IndexEntry> entries) const {
    const Extent index = index_of(shard);
    const auto reader = verifies ? stream_reader(crc_stream(file, index.offset, index.length),
                                                 chunks_in_shard() * kEntryBytes, shard.file->location())
                                 : plain_reader(file, index.offset);
    reader->read(first * kEntryBytes, std::as_writable_bytes(entries));
    reader->finish();
  }

  // Downloads the index of the shard that holds `chunk`, once. Returns false for an index without a checksum,
  // which is not kept, since a second read could not correct it.
  [[nodiscard]] bool keep_index(const Extent& shard, std::int64_t chunk) const {
    if (!metadata_.index_crc || index_of(shard).length > kMostKeptIndexBytes) return false;
    const std::scoped_lock lock(mutex_);
    if (indexes_.contains(shard_number(chunk))) return true;
    std::vector<IndexEntry> entries(chunks_in_shard());
    read_index(shard, shard.file->open(), /*verifies=*/true, 0, entries);
    indexes_[shard_number(chunk)] = std::move(entries);
    return true;
  }

  [[nodiscard]] IndexEntry entry_of(const Extent& shard, const OpenFile& file, std::int64_t chunk) const {
    const Shape counts = Grid{metadata_.shard, grid().cell}.counts();
    Shape position = grid().position(chunk);
    std::ranges::transform(position, counts, position.begin(), std::modulus<>());
    const std::int64_t place = dot(position, strides_of(counts));
    const std::int64_t number = shard_number(chunk);
    {
      const std::scoped_lock lock(mutex_);
      if (const auto kept = indexes_.find(number); kept != indexes_.end()) return kept->second[place];
    }
    // The index grows with the number of chunks, so it is not verified again for each of them.
    std::atomic<std::int32_t>& verified = verified_[number % verified_.size()];
    IndexEntry entry{};
    read_index(shard, file, metadata_.index_crc && verified != number + 1, place, {&entry, 1});
    verified = static_cast<std::int32_t>(number + 1);
    return entry;
  }

  // `file` may be null if the shard's index is kept.
  [[nodiscard]] std::optional<Extent> find_in_shard(const Extent& shard, const OpenFile& file,
                                                    std::int64_t chunk) const {
    const Location& where = shard.file->location();
    const auto [offset, length] = entry_of(shard, file, chunk);
    if (offset == ~std::uint64_t{0} && !complete_) return std::nullopt;
    const auto room = static_cast<std::uint64_t>(shard.length);
    if (offset > room || length > room - offset)
      throw damaged("{}: a shard lacks one of its chunks", where.shown());
    return Extent{shard.file, shard.offset + static_cast<std::int64_t>(offset),
                  static_cast<std::int64_t>(length)};
  }

  void require_length(const Extent& stored) const {
    const std::int64_t due = chunk_bytes() + (metadata_.crc ? 4 : 0);
    if (!metadata_.is_compressed() && stored.length != due) {
      throw damaged("{}: a chunk has {} bytes, and {} are due", stored.file->location().shown(),
                    stored.length, due);
    }
  }

  [[nodiscard]] std::unique_ptr<ChunkReader> decode(const Extent& stored, OpenFile file,
                                                    std::optional<std::uint32_t> crc) const {
    require_length(stored);
    if (access() == Access::kRandom) return plain_reader(std::move(file), stored.offset);
    std::unique_ptr<Stream> stream = metadata_.crc ? crc_stream(file, stored.offset, stored.length, crc)
                                                   : file_stream(file, stored.offset, stored.length, crc);
    if (metadata_.zstd) stream = zstd_stream(std::move(stream));
    if (metadata_.blosc) {
      stream = blosc_stream(std::move(stream), std::move(file), stored.offset,
                            stored.length - (metadata_.crc ? 4 : 0), metadata_);
    }
    return stream_reader(std::move(stream), chunk_bytes(), stored.file->location());
  }

  std::shared_ptr<const KeyValues> values_;
  Metadata metadata_;
  bool complete_;
  bool is_intact_;
  Checksums crcs_;
  mutable std::array<std::atomic<std::int32_t>, 8>
      verified_{};  // a few recent shards, each by its number + 1
  mutable std::mutex mutex_;
  mutable std::map<std::int64_t, std::vector<IndexEntry>> indexes_;  // of remote shards, by their numbers
};

}  // namespace

std::string key_of(std::string_view name, std::string_view part) {
  return name.empty() ? std::string(part) : fmt::format("{}/{}", name, part);
}

std::shared_ptr<const Source> open_array(std::shared_ptr<const KeyValues> values, std::string name,
                                         Metadata metadata, bool complete, Checksums crcs, bool is_intact) {
  return std::make_shared<Array>(std::move(values), std::move(name), std::move(metadata), complete,
                                 std::move(crcs), is_intact);
}

}  // namespace tensorferry::zarr
