#include "train/sharded_array.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/error.h"
#include "format/tiling.h"
#include "kernel/copy.h"
#include "view/views.h"

namespace tensorferry {
namespace {

// The tiles of one shard, made to divide it along the axes that are sharded, so that no tile has two owners.
Grid tiles_within(DType dtype, const Grid& shards) {
  Grid tiles{shards.shape, tiles_for(zeros(dtype, shards.cell)).cell};
  for (std::size_t axis = 0; axis < tiles.cell.size(); ++axis) {
    const std::int64_t size = shards.cell[axis];
    if (size >= shards.shape[axis]) continue;
    const std::int64_t wanted = tiles.cell[axis];
    std::int64_t piece = wanted;
    while (size % piece != 0) --piece;
    if (8 * piece < wanted) {
      for (piece = wanted; size % piece != 0;) ++piece;
    }
    tiles.cell[axis] = piece;
  }
  return tiles;
}

void copy_box(const std::byte* from, const Shape& from_shape, const Box& box, std::byte* to,
              const Shape& to_shape, std::int64_t size) {
  const Shape from_strides = strides_of(from_shape, size);
  const Shape to_strides = strides_of(to_shape, size);
  Strides loops;
  for (std::size_t axis = 0; axis < box.shape.size(); ++axis)
    loops.push_back({box.shape[axis], from_strides[axis], to_strides[axis]});
  strided_copy(from + dot(box.origin, from_strides), to, size, std::move(loops));
}

}  // namespace

// A save asks for the whole chunk at once, and gets it without a copy in between.
class ShardedArraySource::Reader final : public ChunkReader {
 public:
  Reader(const ShardedArraySource& array, std::int64_t chunk) : array_(array), chunk_(chunk) {}

  void read(std::int64_t offset, MutableBytes out) override {
    const Shape& cell = array_.grid().cell;
    const std::int64_t size = size_of(array_.dtype());
    if (std::ssize(out) == volume(cell) * size) return array_.fetch(chunk_, out.data());
    if (padded_.empty()) {
      const Shape shape = array_.grid().box(chunk_).shape;
      std::vector<std::byte> packed(volume(shape) * size);
      array_.fetch(chunk_, packed.data());
      padded_.resize(volume(cell) * size);
      copy_box(packed.data(), shape, whole(shape), padded_.data(), cell, size);
    }
    std::memcpy(out.data(), &padded_[offset], out.size());
  }

 private:
  const ShardedArraySource& array_;
  std::int64_t chunk_;
  std::vector<std::byte> padded_;
};

ShardedArraySource::ShardedArraySource(std::string name, DType dtype, const Grid& shards, bool needs_copy)
    : Source(std::move(name), dtype, tiles_within(dtype, shards), Access::kChecksummed),
      shards_(shards),
      needs_copy_(needs_copy) {}

void ShardedArraySource::add_shard(const Shape& origin, const std::byte* data, std::shared_ptr<void> owner) {
  add_shard(origin, [this, data, owner = std::move(owner)](const Box& box, std::byte* out) {
    copy_box(data, shards_.cell, box, out, box.shape, size_of(dtype()));
  });
}

void ShardedArraySource::add_shard(const Shape& origin, Fetch fetch) {
  fetches_[shards_.number_at(origin)] = std::move(fetch);
}

bool ShardedArraySource::has(std::int64_t chunk) const {
  return fetches_.contains(shards_.number_at(grid().box(chunk).origin));
}

void ShardedArraySource::fetch(std::int64_t chunk, std::byte* out) const {
  Box box = grid().box(chunk);
  if (const auto staged = staged_.find(chunk); staged != staged_.end() && staged->second != out) {
    std::memcpy(out, staged->second, volume(box.shape) * size_of(dtype()));
    return;
  }
  const auto shard = fetches_.find(shards_.number_at(box.origin));
  if (shard == fetches_.end()) throw invalid("this process does not hold that part of it");
  std::ranges::transform(box.origin, shards_.cell, box.origin.begin(), std::modulus<>());
  shard->second(box, out);
}

std::function<void()> ShardedArraySource::stage(std::int64_t chunk, std::byte* place) const {
  staged_[chunk] = place;
  return [this, chunk, place] { fetch(chunk, place); };
}

std::unique_ptr<ChunkReader> ShardedArraySource::open(std::int64_t chunk) const {
  return std::make_unique<Reader>(*this, chunk);
}

}  // namespace tensorferry
