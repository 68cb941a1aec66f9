#include "ops/convert/block_server.h"

#include <algorithm>

#include "core/error.h"
#include "core/stop.h"
#include "train/messages.h"
#include "view/lower.h"

namespace tensorferry {
namespace {

// The cache is searched from its front, so it must stay short even if its blocks are tiny.
constexpr std::size_t kMostCachedBlocks = 256;

Error requests_refused() { return {Error::Kind::kCancelled, "interrupted"}; }

Box moved_by(Box box, const Shape& offset) {
  std::ranges::transform(box.origin, offset, box.origin.begin(), std::plus<>());
  return box;
}

}  // namespace

std::size_t BlockServer::add(const Tensor& array, const Grid& blocks) {
  arrays_.push_back({array, &dynamic_cast<const ShardedArraySource&>(source_of(array)), blocks});
  return arrays_.size() - 1;
}

bool BlockServer::holds(const ShardedArraySource& array, const Box& box) const {
  bool has_all = array.scope() != ShardedArraySource::Scope::kHost || holders_.process_index == 0;
  for_each_cell(array.shard_grid(), box,
                [&](std::int64_t shard) { has_all = has_all && array.shards().contains(shard); });
  return has_all;
}

void BlockServer::serve(const std::function<void()>& job) {
  takes_requests_ = true;
  const StopScope::Context context = StopScope::current();
  std::atomic<bool> has_failed = false;
  std::future<void> running = std::async(std::launch::async, [&] {
    StopScope::inherit(context);
    const StopScope on_failure(&has_failed);
    const std::unique_ptr<BlockServer, decltype([](BlockServer* self) { self->refuse_requests(); })> ender(
        this);
    job();
  });
  try {
    serve_until_all_are_done(running);
  } catch (...) {
    has_failed = true;
    refuse_requests();
    throw;
  }
}

// An empty message says that a job is over, and an empty verdict that all are.
void BlockServer::serve_until_all_are_done(std::future<void>& job) {
  const auto ask = [&] {
    if (const std::optional<Key> key = next_remote_block()) return pack(*key);
    if (job.valid()) job.get();
    return std::string();
  };
  const auto choose = [](std::vector<std::string>& requests) {
    const auto first = std::ranges::find_if_not(requests, &std::string::empty);
    return ProcessGroup::Verdict{first == requests.end() ? "" : std::move(*first)};
  };
  for (std::string chosen; !(chosen = holders_.group->decide(ask, choose).common).empty();) {
    const auto key = unpack<Key>(chosen);
    publish(key, combine_block(key));
  }
}

// Serves the blocks that this process holds, until one is wanted that it does not. Returns nullopt once the
// job is over.
std::optional<BlockServer::Key> BlockServer::next_remote_block() {
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !wanted_.empty() || !takes_requests_; });
    if (wanted_.empty()) return std::nullopt;
    const Key key = wanted_.front().key;
    lock.unlock();
    const Array& array = arrays_[key.first];
    if (!holds(*array.source, array.blocks.box(key.second))) return key;
    publish(key, copy_own_block(key));
  }
}

HostBox BlockServer::copy_own_block(const Key& key) {
  const Array& array = arrays_[key.first];
  const Box box = array.blocks.box(key.second);
  const Grid& shards = array.source->shard_grid();
  const std::int64_t shard = shards.number_at(box.origin);
  const Box part = part_within(box, shards.box(shard));
  // A device's copy of a full block needs no second one.
  if (const Shard& first = array.source->shards().at(shard);
      first.start_copy && first.can_be_cut && part.shape == array.blocks.cell)
    return first.start_copy(part)();
  std::shared_ptr<Arena> buffer = own_part(key);
  return {buffer->all().data(), std::move(buffer)};
}

// A process that fails says so in a round of its own, since the others would wait in the collective for ever.
HostBox BlockServer::combine_block(const Key& key) {
  std::shared_ptr<Arena> buffer;
  std::function<void()> combine;
  holders_.group->run_on_all([&] {
    StopScope::throw_if_stopped();
    buffer = own_part(key);
    combine = holders_.prepare_combining(buffer);
  });
  combine();
  return {buffer->all().data(), std::move(buffer)};
}

// Returns a block with zeros where this process holds nothing.
std::shared_ptr<Arena> BlockServer::own_part(const Key& key) {
  const Array& array = arrays_[key.first];
  const Box box = array.blocks.box(key.second);
  const Grid& shards = array.source->shard_grid();
  auto buffer = std::make_shared<Arena>(bytes_of_block(key));
  std::vector<std::function<std::pair<Box, HostBox>()>> copies;
  for_each_cell(shards, box, [&](std::int64_t shard) {
    if (holds(*array.source, shards.box(shard))) copies.push_back(start_copy(array, shard, box));
  });
  for (const auto& wait : copies) {
    const auto [copied, copy] = wait();
    copy_overlap(copied, copy.data, {box.origin, array.blocks.cell}, buffer->all().data(),
                 size_of(array.source->dtype()));
  }
  return buffer;
}

// Begins to bring a shard's part of `box` to the host. The result waits for it, and gives a box of the array
// that contains that part.
std::function<std::pair<Box, HostBox>()> BlockServer::start_copy(const Array& array, std::int64_t shard,
                                                                 const Box& box) {
  const Shard& from = array.source->shards().at(shard);
  const Box frame = array.source->shard_grid().box(shard);
  if (from.start_copy && from.can_be_cut) {
    const Box part = part_within(box, frame);
    return [wait = from.start_copy(part), copied = moved_by(part, frame.origin)] {
      return std::pair(copied, wait());
    };
  }
  if (!from.start_copy) return [frame, &from] { return std::pair(frame, from.in_memory); };
  if (whole_shards_.first != &array) whole_shards_ = {&array, {}};
  HostBox& copy = whole_shards_.second[shard];
  if (copy.data == nullptr) copy = from.start_copy(whole(frame.shape))();
  return [frame, copy] { return std::pair(frame, copy); };
}

std::int64_t BlockServer::bytes_of_block(const Key& key) const {
  const Array& array = arrays_[key.first];
  return volume(array.blocks.cell) * size_of(array.source->dtype());
}

// A block that another process asked for is kept too, since all do the same work at nearly the same time.
void BlockServer::publish(const Key& key, const HostBox& block) {
  // Freeing a block may take the GIL, so it happens after the lock is released.
  decltype(cache_) evicted;
  const std::scoped_lock lock(mutex_);
  if (!takes_requests_) return;
  if (const auto waiting = std::ranges::find(wanted_, key, &Wanted::key); waiting != wanted_.end()) {
    waiting->promise.set_value(block);
    wanted_.erase(waiting);
  }
  cache_.emplace_front(key, block);
  cached_bytes_ += bytes_of_block(key);
  while (cache_.size() > 1 && (cached_bytes_ > cache_bytes_ || cache_.size() > kMostCachedBlocks)) {
    cached_bytes_ -= bytes_of_block(cache_.back().first);
    evicted.splice(evicted.end(), cache_, std::prev(cache_.end()));
  }
}

void BlockServer::refuse_requests() {
  const std::scoped_lock lock(mutex_);
  takes_requests_ = false;
  for (Wanted& each : wanted_) each.promise.set_exception(std::make_exception_ptr(requests_refused()));
  wanted_.clear();
  changed_.notify_all();
}

HostBox BlockServer::get(std::size_t array, std::int64_t block) {
  const Key key(array, block);
  std::unique_lock lock(mutex_);
  if (!takes_requests_) throw requests_refused();
  if (const auto found = std::ranges::find(cache_, key, &std::pair<Key, HostBox>::first);
      found != cache_.end()) {
    cache_.splice(cache_.begin(), cache_, found);
    return found->second;
  }
  auto waiting = std::ranges::find(wanted_, key, &Wanted::key);
  if (waiting == wanted_.end()) waiting = wanted_.insert(wanted_.end(), {key});
  const std::shared_future<HostBox> result = waiting->block;
  changed_.notify_all();
  lock.unlock();
  return result.get();
}

}  // namespace tensorferry
