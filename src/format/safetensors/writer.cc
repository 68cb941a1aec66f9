#include "format/safetensors/writer.h"

#include <algorithm>

#include "format/safetensors/header.h"
#include "format/safetensors/reader.h"
#include "format/safetensors/shards.h"
#include "format/tiling.h"
#include "kernel/checksum.h"

namespace tensorferry::safetensors {
namespace {

class ShardWriter final : public Writer {
 public:
  ShardWriter(const Tree& tree, const Store::Traits& traits, const std::string& file)
      : Writer(traits), sidecar_name_(file.empty() ? kSidecarFile : sidecar_beside(file)) {
    auto assigned = assign_shards(tree, !file.empty(), [](const Leaf& leaf) { return leaf.tensor.bytes(); });
    for (auto& leaves : assigned) {
      std::ranges::stable_sort(leaves, {}, [](const Leaf* leaf) {
        return alignment_rank(leaf->tensor.dtype(), leaf->tensor.bytes());
      });
      add_shard(file.empty() ? shard_name(shards_.size(), assigned.size()) : file, leaves);
    }
  }

  [[nodiscard]] Unit unit(std::int64_t number) const override {
    const Part& part = parts_[number];
    const std::int64_t offset = place(number).offset;
    Unit unit{.bytes = offset % kPageBytes + (offset == 0 ? std::ssize(shards_[part.shard].head) : 0)};
    for (std::int64_t slab = part.first_slab; slab < part.first_slab + part.slabs; ++slab) {
      const std::size_t tensor = std::ranges::upper_bound(slab_ends_, slab) - slab_ends_.begin();
      const Box box = grids_[tensor].box(slab - (tensor > 0 ? slab_ends_[tensor - 1] : 0));
      unit.segments.push_back({tensor, box, box.shape, unit.bytes});
      unit.bytes += volume(box.shape) * size_of(tensors()[tensor].dtype());
    }
    return unit;
  }

  Bytes encode(std::int64_t number, MutableBytes buffer) override {
    const Part& part = parts_[number];
    if (place(number).offset == 0) std::ranges::copy(bytes_of(shards_[part.shard].head), buffer.begin());
    std::int64_t slab = part.first_slab;
    for (const Segment& segment : unit(number).segments) {
      const std::int64_t bytes = volume(segment.box.shape) * size_of(tensors()[segment.tensor].dtype());
      crcs_[slab++] = crc32c(buffer.subspan(segment.offset, bytes));
    }
    return buffer.subspan(place(number).offset % kPageBytes);
  }

  void finish(Sidecar sidecar) override {
    for (const Shard& shard : shards_) {
      if (shard.head_apart) shard.file.write(staging(), 0, bytes_of(shard.head));
    }
    finish_files();
    ShardRecords records(std::move(sidecar));
    std::size_t tensor = 0;
    for (const Shard& shard : shards_) {
      records.add_shard(shard.file, shard.head);
      for (; tensor < shard.end_tensor; ++tensor) {
        records.add_tensor(names()[tensor], grids_[tensor],
                           std::span(crcs_).first(slab_ends_[tensor]).last(grids_[tensor].size()));
      }
    }
    records.put(staging(), sidecar_name_);
  }

 private:
  struct Shard {
    PartedFile& file;
    std::string head;
    bool head_apart = true;  // false if it is too small to be a part of its own, and starts the first unit
    std::size_t end_tensor = 0;
  };

  // A unit: slabs that follow each other in one shard.
  struct Part {
    std::size_t shard;
    std::int64_t first_slab;
    std::int64_t slabs;
  };

  void add_shard(const std::string& name, const std::vector<const Leaf*>& leaves) {
    Shard& shard = shards_.emplace_back(Shard{add_file(name)});
    std::vector<TensorEntry> entries;
    std::int64_t data_bytes = 0;
    for (const Leaf* leaf : leaves) {
      add_tensor(*leaf);
      entries.push_back(
          {names().back(), leaf->tensor.dtype(), leaf->tensor.shape(), data_bytes, leaf->tensor.bytes()});
      data_bytes += leaf->tensor.bytes();
    }
    shard.head = encode_head(entries);
    shard.end_tensor = tensors().size();
    shard.head_apart = std::ssize(shard.head) >= traits().min_part_bytes || data_bytes == 0;
    if (shard.head_apart) shard.file.expect(std::ssize(shard.head));

    std::int64_t bytes = shard.head_apart ? 0 : std::ssize(shard.head);
    std::int64_t slabs = 0;
    const auto close_part = [&] {
      if (slabs > 0) {
        parts_.push_back({shards_.size() - 1, std::ssize(crcs_) - slabs, slabs});
        add_unit(&shard.file, bytes);
      }
      bytes = slabs = 0;
    };
    for (const Leaf* leaf : leaves) {
      const Grid& grid = grids_.emplace_back(slabs_for(leaf->tensor));
      for (std::int64_t i = 0, count = grid.size(); i < count; ++i) {
        const std::int64_t slab_bytes = volume(grid.box(i).shape) * size_of(leaf->tensor.dtype());
        const bool packs = slab_bytes < kSmallBytes && bytes < kPackBytes;
        if (!packs && bytes >= traits().min_part_bytes) close_part();
        crcs_.push_back(0);
        bytes += slab_bytes;
        ++slabs;
        if (slab_bytes >= kSmallBytes && bytes >= traits().min_part_bytes) close_part();
      }
      slab_ends_.push_back(std::ssize(crcs_));
    }
    close_part();
  }

  [[nodiscard]] std::span<std::uint32_t> words(std::int64_t number) override {
    return std::span(crcs_).subspan(parts_[number].first_slab, parts_[number].slabs);
  }

  std::string sidecar_name_;
  std::deque<Shard> shards_;
  std::vector<Grid> grids_;              // the slabs of each tensor
  std::vector<std::int64_t> slab_ends_;  // for each tensor, the number of slabs up to its end
  std::vector<std::uint32_t> crcs_;      // the checksum of each slab
  std::vector<Part> parts_;
};

}  // namespace

std::unique_ptr<Writer> make_writer(const Tree& tree, const Store::Traits& traits, const std::string& file) {
  return std::make_unique<ShardWriter>(tree, traits, file);
}

}  // namespace tensorferry::safetensors
