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

// Returns tiles that divide a shard along the sharded axes, so that no tile has two owners. If the shard's
// length has no suitable divisor, a local array's tiles cross its shards, and other arrays' tiles get
// thinner.
Grid tiles_within(DType dtype, const Grid& shards, bool is_local) {
  Grid tiles{shards.shape, tiles_for(zeros(dtype, shards.cell)).cell};
  const std::int64_t usual = volume(tiles.cell);
  for (std::size_t axis = 0; axis < tiles.cell.size(); ++axis) {
    const std::int64_t size = shards.cell[axis];
    if (size >= shards.shape[axis]) continue;
    const std::int64_t wanted = tiles.cell[axis];
    std::int64_t piece = wanted;
    while (size % piece != 0) --piece;
    if (8 * piece < wanted) {
      for (piece = wanted; !is_local && size % piece != 0;) ++piece;
    }
    tiles.cell[axis] = piece;
  }
  for (std::size_t axis = 0; axis < tiles.cell.size() && volume(tiles.cell) > 4 * usual; ++axis) {
    if (shards.cell[axis] >= shards.shape[axis])
      tiles.cell[axis] = std::max<std::int64_t>(tiles.cell[axis] * usual / volume(tiles.cell), 1);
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

ShardedArraySource::ShardedArraySource(std::string name, DType dtype, const Grid& shards, bool needs_copy,
                                       bool is_local)
    : Source(std::move(name), dtype, tiles_within(dtype, shards, is_local), Access::kChecksummed),
      shards_(shards),
      needs_copy_(needs_copy),
      is_local_(is_local) {}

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
  const Box box = grid().box(chunk);
  if (const auto staged = staged_.find(chunk); staged != staged_.end() && staged->second != out) {
    std::memcpy(out, staged->second, volume(box.shape) * size_of(dtype()));
    return;
  }
  // The chunk lies in one shard, unless the array is local.
  Box span = box;
  for (std::size_t axis = 0; axis < box.shape.size(); ++axis) {
    span.origin[axis] = box.origin[axis] / shards_.cell[axis];
    span.shape[axis] = (box.origin[axis] + box.shape[axis] - 1) / shards_.cell[axis] - span.origin[axis] + 1;
  }
  const Grid touched{span.shape, Shape(span.shape.size(), 1)};
  const std::int64_t size = size_of(dtype());
  for (std::int64_t i = 0; i < touched.size(); ++i) {
    Shape corner = touched.position(i);
    Box part = box;
    Shape offset = corner;
    for (std::size_t axis = 0; axis < box.shape.size(); ++axis) {
      corner[axis] = (corner[axis] + span.origin[axis]) * shards_.cell[axis];
      part.origin[axis] = std::max<std::int64_t>(box.origin[axis] - corner[axis], 0);
      offset[axis] = corner[axis] + part.origin[axis] - box.origin[axis];
      part.shape[axis] = std::min(shards_.cell[axis] - part.origin[axis], box.shape[axis] - offset[axis]);
    }
    const auto shard = fetches_.find(shards_.number_at(corner));
    if (shard == fetches_.end()) throw invalid("this process does not hold that part of it");
    if (touched.size() == 1) return shard->second(part, out);
    std::vector<std::byte> packed(volume(part.shape) * size);
    shard->second(part, packed.data());
    copy_box(packed.data(), part.shape, whole(part.shape), out + dot(offset, strides_of(box.shape, size)),
             box.shape, size);
  }
}

std::function<void()> ShardedArraySource::stage(std::int64_t chunk, std::byte* place) const {
  staged_[chunk] = place;
  return [this, chunk, place] { fetch(chunk, place); };
}

std::unique_ptr<ChunkReader> ShardedArraySource::open(std::int64_t chunk) const {
  return std::make_unique<Reader>(*this, chunk);
}

}  // namespace tensorferry
