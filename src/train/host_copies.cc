#include "train/host_copies.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/parallel.h"

namespace tensorferry {
namespace {

// A slab of a shard is first cut out on its device, and two are under way at a time.
constexpr std::int64_t kMaxDeviceSlabBytes = 256 * kMiB;
// A wait may end in a copy on the host, but each also takes the GIL.
constexpr int kMostWaiters = 4;
// Slabs of this size spread the copying of a NumPy array over the threads.
constexpr std::int64_t kMemorySlabBytes = 8 * kMiB;
// Cutting a smaller shard on its device would take longer than copying all of it.
constexpr std::int64_t kLeastCutBytes = 64 * kMiB;
// Threads work on a few neighboring slabs at a time, so more of them would only take memory.
constexpr std::size_t kLeastCachedSlabs = 16;
constexpr std::size_t kMostCachedSlabs = 256;

Grid slabs_of(const ShardedArraySource& array, std::int64_t cache_bytes) {
  const Shape& shard = array.shard_grid().cell;
  const Shard& first = array.shards().begin()->second;
  if (!first.can_be_cut) return one_cell(shard);
  // The tiles of all local shards are written in turn, so each shard needs a slab in the cache.
  const std::int64_t bytes = first.start_copy
                                 ? std::min(cache_bytes / 2 / std::ssize(array.shards()), kMaxDeviceSlabBytes)
                                 : kMemorySlabBytes;
  const Shape& tile = array.grid().cell;
  Shape slab = slab_shape(Grid{shard, tile}.counts(), std::max<std::int64_t>(bytes / array.chunk_bytes(), 1));
  for (std::size_t axis = 0; axis < slab.size(); ++axis)
    slab[axis] = std::min(slab[axis] * tile[axis], shard[axis]);
  return {shard, slab};
}

}  // namespace

// One box of a shard that is to be staged.
struct HostCopies::Copy {
  Array* array;
  std::int64_t shard;
  std::optional<std::int64_t> slab;  // nullopt stands for the whole shard

  [[nodiscard]] Box box() const { return slab ? array->slabs.box(*slab) : whole(array->slabs.shape); }
  [[nodiscard]] std::int64_t bytes() const { return volume(box().shape) * size_of(array->source->dtype()); }
  [[nodiscard]] const Shard& from() const { return array->source->shards().at(shard); }
  [[nodiscard]] HostBox& to() const {
    StagedShard& staged = array->staged[shard];
    return slab ? staged.slabs[*slab] : staged.whole;
  }
};

HostCopies::HostCopies(const Tree& tree, const Budget& budget) : tree_(tree), budget_(budget) {
  for (std::size_t leaf = 0; leaf < tree.size(); ++leaf) {
    const ShardedArraySource* source = sharded_array_of(tree[leaf]);
    if (source == nullptr || source->shards().empty() || !source->shards().begin()->second.start_copy)
      continue;
    copies_on_demand_ |= add(leaf) != nullptr;
  }
}

// Returns null for a leaf that needs no copy.
HostCopies::Array* HostCopies::add(std::size_t leaf) {
  const ShardedArraySource* source = sharded_array_of(tree_[leaf]);
  if (source == nullptr || !source->needs_copy() || source->shards().empty()) return nullptr;
  const auto [entry, is_new] = arrays_.try_emplace(source);
  Array& array = entry->second;
  if (!is_new) return &array;
  array = {tree_[leaf].tensor, source, slabs_of(*source, budget_.memory_bytes / 8)};
  source->read_through(
      [this, &array](std::int64_t shard, const Box& box, const ShardedArraySource::Take& take) {
        supply(array, shard, box, take);
      });
  return &array;
}

HostCopies::~HostCopies() {
  for (const auto& [source, array] : arrays_) array.source->read_through(nullptr);
}

// Returns the whole shard if that fits in `room` and is worth it, and otherwise the slabs with an owned tile.
std::vector<HostCopies::Copy> HostCopies::copies_of(Array& array, std::int64_t shard,
                                                    const std::vector<bool>& owned, std::int64_t room) {
  const Box frame = array.source->shard_grid().box(shard);
  const Grid& tiles = array.source->grid();
  std::set<std::int64_t> slabs;
  for_each_cell(tiles, frame, [&](std::int64_t tile) {
    if (owned[tile])
      for_each_cell(array.slabs, part_within(tiles.box(tile), frame), [&](auto slab) { slabs.insert(slab); });
  });
  const Copy all{&array, shard};
  const bool is_worth_it = all.bytes() < kLeastCutBytes || 2 * std::ssize(slabs) > array.slabs.size();
  if (!slabs.empty() &&
      (array.slabs.size() == 1 || (all.from().start_copy && is_worth_it && all.bytes() <= room)))
    return {all};
  return mapped(slabs, [&](std::int64_t slab) { return Copy{&array, shard, slab}; });
}

HostCopies::Staged HostCopies::stage(const OwnedChunks& owned, std::int64_t limit,
                                     const std::atomic<bool>* cancel) {
  Staged staged;
  std::vector<Copy> from_devices;
  std::vector<Copy> in_memory;
  copies_on_demand_ = false;
  for (std::size_t leaf = 0; leaf < tree_.size(); ++leaf) {
    Array* array = add(leaf);
    if (array == nullptr) continue;
    for (const auto& [number, shard] : array->source->shards()) {
      for (const Copy& copy : copies_of(*array, number, owned[leaf], limit - staged.bytes)) {
        if (staged.bytes + copy.bytes() > limit) {
          staged.left_bytes += copy.bytes();
          copies_on_demand_ |= static_cast<bool>(shard.start_copy);
          continue;
        }
        staged.bytes += copy.bytes();
        (shard.start_copy ? from_devices : in_memory).push_back(copy);
      }
    }
  }
  cache_.clear();
  cached_bytes_ = 0;
  copy_from_devices(from_devices, cancel);
  copy_in_memory(in_memory);
  return staged;
}

void HostCopies::copy_from_devices(const std::vector<Copy>& copies, const std::atomic<bool>* cancel) const {
  using Pending = std::pair<HostBox*, std::function<HostBox()>>;
  const auto start = [](const Copy& copy) { return Pending(&copy.to(), copy.from().start_copy(copy.box())); };
  const auto finish = [&](const Pending& pending) {
    throw_if_cancelled(cancel);
    *pending.first = pending.second();
  };
  std::vector<Pending> shards;
  for (const Copy& copy : copies) {
    if (!copy.slab) shards.push_back(start(copy));
  }
  // A wait sets all these copies going, so one comes before the slabs.
  if (!shards.empty()) finish(shards.front());
  std::optional<Pending> last_slab;
  for (const Copy& copy : copies) {
    if (!copy.slab) continue;
    if (const std::optional<Pending> earlier = std::exchange(last_slab, start(copy))) finish(*earlier);
  }
  if (last_slab) finish(*last_slab);
  parallel_for(shards.size(), std::min(budget_.threads, kMostWaiters), [&](std::size_t i) {
    if (i > 0) finish(shards[i]);
  });
}

void HostCopies::copy_in_memory(const std::vector<Copy>& copies) {
  std::vector<std::int64_t> offsets{0};
  for (const Copy& copy : copies) offsets.push_back(offsets.back() + copy.bytes());
  std::byte* const start = arena_.emplace(offsets.back()).all().data();
  parallel_for(copies.size(), budget_.threads, [&](std::size_t i) {
    const Array& array = *copies[i].array;
    copy_overlap(whole(array.slabs.shape), copies[i].from().in_memory.data, copies[i].box(),
                 start + offsets[i], size_of(array.source->dtype()));
  });
  for (std::size_t i = 0; i < copies.size(); ++i) copies[i].to() = {start + offsets[i]};
}

bool HostCopies::needs_caller(const Source& array, const Box& box) const {
  const auto found = arrays_.find(&array);
  if (found == arrays_.end()) return false;
  const Array& own = found->second;
  const Grid& shards = own.source->shard_grid();
  bool is_staged = true;
  for_each_cell(shards, box, [&](std::int64_t shard) {
    const auto staged = own.staged.find(shard);
    if (staged != own.staged.end() && staged->second.whole.data != nullptr) return;
    for_each_cell(own.slabs, part_within(box, shards.box(shard)), [&](std::int64_t slab) {
      is_staged &= staged != own.staged.end() && staged->second.slabs.contains(slab);
    });
  });
  return !is_staged;
}

void HostCopies::release_arrays() {
  for (const auto& [source, array] : arrays_) array.source->drop_shards();
  cache_.clear();
  copies_on_demand_ = false;
}

void HostCopies::supply(const Array& array, std::int64_t shard, const Box& box,
                        const ShardedArraySource::Take& take) {
  const auto found = array.staged.find(shard);
  const StagedShard* staged = found == array.staged.end() ? nullptr : &found->second;
  if (staged != nullptr && staged->whole.data != nullptr)
    return take(whole(array.slabs.shape), staged->whole.data);
  const std::byte* in_memory = array.source->shards().at(shard).in_memory.data;
  if (in_memory != nullptr) return take(whole(array.slabs.shape), in_memory);
  for_each_cell(array.slabs, box, [&](std::int64_t slab) {
    const bool is_staged = staged != nullptr && staged->slabs.contains(slab);
    take(array.slabs.box(slab), (is_staged ? staged->slabs.at(slab) : on_demand(array, shard, slab)).data);
  });
}

// The cache gets half of cache_bytes(). The rest is for the slab in transit, and those still being read.
HostBox HostCopies::on_demand(const Array& array, std::int64_t shard, std::int64_t slab) {
  const std::scoped_lock lock(mutex_);
  const std::tuple key(&array, shard, slab);
  if (const auto found = std::ranges::find(cache_, key, &Cached::key); found != cache_.end()) {
    cache_.splice(cache_.begin(), cache_, found);
    return found->copy;
  }
  const Box box = array.slabs.box(slab);
  const std::int64_t bytes = volume(box.shape) * size_of(array.source->dtype());
  const std::size_t most_slabs =
      std::clamp(4 * array.source->shards().size(), kLeastCachedSlabs, kMostCachedSlabs);
  while (!cache_.empty() && (cached_bytes_ + bytes > cache_bytes() / 2 || cache_.size() >= most_slabs)) {
    cached_bytes_ -= cache_.back().bytes;
    cache_.pop_back();
  }
  cache_.push_front({key, array.source->shards().at(shard).start_copy(box)(), bytes});
  cached_bytes_ += bytes;
  return cache_.front().copy;
}

}  // namespace tensorferry
