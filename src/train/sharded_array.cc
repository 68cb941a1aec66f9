#include "train/sharded_array.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/error.h"
#include "format/tiling.h"
#include "kernel/copy.h"
#include "view/lower.h"
#include "view/views.h"

namespace tensorferry {
namespace {

// A job that grows cuts the same axes finer, and its hosts read whole tiles. So a global array's tiles are
// narrow on those axes, by up to this many halvings, and with rows of at least this many bytes.
constexpr int kHalvings = 4;
constexpr std::int64_t kLeastRowBytes = 64;

Shape narrowed(DType dtype, const Grid& shards) {
  Shape part = shards.cell;
  for (int round = 0; round < kHalvings; ++round) {
    for (std::size_t axis = 0; axis < part.size(); ++axis) {
      const bool stays_wide = axis + 1 < part.size() || part[axis] * size_of(dtype) >= 2 * kLeastRowBytes;
      if (shards.cell[axis] < shards.shape[axis] && part[axis] % 2 == 0 && stays_wide &&
          volume(part) * size_of(dtype) >= 2 * kMiB)
        part[axis] /= 2;
    }
  }
  return part;
}

// Returns tiles that divide a shard along the sharded axes, so that no tile has two owners. If the shard's
// length has no suitable divisor, a local array's tiles cross its shards, and other arrays' tiles get
// thinner.
Grid tiles_within(DType dtype, const Grid& shards, bool is_local) {
  Grid tiles{shards.shape, tiles_for(zeros(dtype, is_local ? shards.cell : narrowed(dtype, shards))).cell};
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

}  // namespace

void for_each_cell(const Grid& grid, const Box& box, const std::function<void(std::int64_t)>& visit) {
  Shape first = box.origin;
  Grid touched{box.shape, Shape(box.shape.size(), 1)};
  for (std::size_t axis = 0; axis < first.size(); ++axis) {
    first[axis] /= grid.cell[axis];
    touched.shape[axis] = ceil_div(box.origin[axis] + box.shape[axis], grid.cell[axis]) - first[axis];
  }
  const Shape strides = strides_of(grid.counts());
  const std::int64_t start = dot(first, strides);
  for (std::int64_t i = 0, count = touched.size(); i < count; ++i)
    visit(start + dot(touched.position(i), strides));
}

Box part_within(const Box& box, const Box& frame) {
  Box part = box;
  for (std::size_t axis = 0; axis < box.shape.size(); ++axis) {
    const std::int64_t start = box.origin[axis] - frame.origin[axis];
    part.origin[axis] = std::max<std::int64_t>(start, 0);
    part.shape[axis] = std::min(start + box.shape[axis], frame.shape[axis]) - part.origin[axis];
  }
  return part;
}

void copy_overlap(const Box& from, const std::byte* source, const Box& to, std::byte* target,
                  std::int64_t element_size) {
  const Box in_source = part_within(to, from);
  const Shape from_strides = strides_of(from.shape, element_size);
  const Shape to_strides = strides_of(to.shape, element_size);
  Strides loops;
  for (std::size_t axis = 0; axis < from.shape.size(); ++axis)
    loops.push_back({in_source.shape[axis], from_strides[axis], to_strides[axis]});
  strided_copy(source + dot(in_source.origin, from_strides),
               target + dot(part_within(from, to).origin, to_strides), element_size, std::move(loops));
}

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
      copy_overlap(whole(shape), packed.data(), whole(cell), padded_.data(), size);
    }
    std::memcpy(out.data(), &padded_[offset], out.size());
  }

 private:
  const ShardedArraySource& array_;
  std::int64_t chunk_;
  std::vector<std::byte> padded_;
};

ShardedArraySource::ShardedArraySource(std::string name, DType dtype, const Grid& shards, bool needs_copy,
                                       Scope scope)
    : Source(std::move(name), dtype, tiles_within(dtype, shards, scope != Scope::kGlobal),
             Access::kChecksummed),
      shard_grid_(shards),
      needs_copy_(needs_copy),
      scope_(scope) {}

void ShardedArraySource::add_shard(const Shape& origin, Shard shard) {
  shards_[shard_grid_.number_at(origin)] = std::move(shard);
}

void ShardedArraySource::drop_shards() const {
  for (auto& [number, shard] : shards_) shard = {.replicas = shard.replicas};
}

bool ShardedArraySource::has(std::int64_t chunk) const {
  return shards_.contains(shard_grid_.number_at(grid().box(chunk).origin));
}

void ShardedArraySource::supply(std::int64_t number, const Box& box, const Take& take) const {
  const auto found = shards_.find(number);
  if (found == shards_.end()) throw invalid("this process does not hold that part of it");
  if (supplier_) return supplier_(number, box, take);
  const Shard& shard = found->second;
  if (!shard.start_copy) return take(whole(shard_grid_.cell), shard.in_memory.data);
  const Box copied = shard.can_be_cut ? box : whole(shard_grid_.cell);
  take(copied, shard.start_copy(copied)().data);
}

// The chunk lies in one shard if the array is global.
void ShardedArraySource::fetch(std::int64_t chunk, std::byte* out) const {
  const Box box = grid().box(chunk);
  for_each_cell(shard_grid_, box, [&](std::int64_t number) {
    const Box shard = shard_grid_.box(number);
    supply(number, part_within(box, shard), [&](Box held, const std::byte* data) {
      std::ranges::transform(held.origin, shard.origin, held.origin.begin(), std::plus<>());
      copy_overlap(held, data, box, out, size_of(dtype()));
    });
  });
}

std::unique_ptr<ChunkReader> ShardedArraySource::open(std::int64_t chunk) const {
  return std::make_unique<Reader>(*this, chunk);
}

const ShardedArraySource* sharded_array_of(const Leaf& leaf) {
  return leaf.tensor ? dynamic_cast<const ShardedArraySource*>(&source_of(leaf.tensor)) : nullptr;
}

}  // namespace tensorferry
