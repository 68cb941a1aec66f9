#include "engine/downloads.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/stop.h"

namespace tensorferry {
namespace {

// In bytes a second.
constexpr double kFastConnectionRate = 32e6;
// A streamed read that waits for a block checks for a stop this often.
constexpr std::chrono::milliseconds kStopCheck(50);

}  // namespace

struct Downloads::Group {
  struct Block {
    std::byte* memory = nullptr;
    std::vector<std::uint32_t> waiting;  // the reads that cannot start without it
    int uses = 0;
    bool has_arrived = false;
    std::exception_ptr failure;
  };

  // Only the thread that has taken a range touches these.
  struct Range {
    std::uint32_t next_block = 0;
    std::uint32_t asked_until = 0;  // the block at which the open request ends
    std::shared_ptr<const InputFile> file;
    std::unique_ptr<InputFile> request;
    std::exception_ptr failure;
  };

  Group(const DownloadPlan& downloads, std::uint32_t index)
      : number(index),
        plan(downloads.groups[index]),
        layout(join_pieces(downloads.pieces_of(plan), plan.joining, downloads.block_bytes)),
        blocks(layout.blocks.size()),
        ranges(layout.ranges.size()),
        missing(plan.reads),
        blocks_left(layout.blocks.size()),
        reads_left(plan.reads) {
    for (const Ranges::Use& use : layout.uses) {
      ++blocks[use.block].uses;
      if (plan.joining.is_streamed && &use != layout.uses.data()) continue;
      blocks[use.block].waiting.push_back(use.piece.read);
      ++missing[use.piece.read - plan.first_read];
    }
    for (std::uint32_t range = 0; range < ranges.size(); ++range) {
      ranges[range].next_block = layout.ranges[range].first_block;
      park(range);
    }
  }

  void park(std::uint32_t range) { idle.emplace(layout.blocks[ranges[range].next_block].turn, range); }
  [[nodiscard]] std::int64_t borrowed() const { return std::max<std::int64_t>(held - plan.blocks, 0); }

  const std::uint32_t number;
  const DownloadPlan::Group& plan;
  const Ranges layout;
  std::vector<Block> blocks;
  std::vector<Range> ranges;
  std::vector<int> missing;  // how many blocks each read waits for
  // Holds the unfinished ranges that no thread has taken, after the turns of their next blocks.
  std::set<std::pair<std::uint32_t, std::uint32_t>> idle;
  std::uint32_t granted = 0;  // the blocks with earlier turns have been given memory
  std::int64_t held = 0;      // so many of them still have it
  std::size_t blocks_left;
  std::uint32_t reads_left;
  int threads = 0;
  std::condition_variable arrival;
};

Downloads::Downloads(const DownloadPlan& downloads, Hooks hooks)
    : plan_(downloads),
      hooks_(std::move(hooks)),
      memory_(downloads.blocks * downloads.block_bytes),
      limit_(downloads.threads, downloads.connections),
      unreserved_blocks_(downloads.blocks) {
  for (std::int64_t block = plan_.blocks; block-- > 0;)
    free_memory_.push_back(&memory_.all()[block * plan_.block_bytes]);
  for (const DownloadPlan::Group& group : plan_.groups) unstarted_ranges_ += group.ranges;
  const Lock lock(mutex_);
  std::ignore = admit();
  wake_thread();
}

Downloads::~Downloads() {
  Lock lock(mutex_);
  is_over_ = true;
  lock.unlock();
  has_work_.notify_all();
  threads_.clear();
}

// On a busy machine a fast connection delivers in bursts, so its mean rate would not show it.
bool Downloads::has_fast_connections() {
  const Lock lock(mutex_);
  return 3 * fast_bytes_ > arrived_bytes_;
}

// The last ranges do not wait for a round of their own, in which they would leave most of the link unused.
int Downloads::limit() const {
  return std::min(limit_.value() * (unstarted_ranges_ <= limit_.value() ? 2 : 1), plan_.connections);
}

// Has one more thread look for work. Each that finds some calls this in turn.
void Downloads::wake_thread() {
  if (is_over_ || busy_threads_ >= limit()) return;
  if (busy_threads_ < std::ssize(threads_)) return has_work_.notify_one();
  threads_.emplace_back([this] { hooks_.run_thread([&] { serve(); }); });
}

void Downloads::serve() try {
  for (Lock lock(mutex_); !is_over_;) {
    const std::optional<Job> job = take_job();
    if (!job) {
      has_work_.wait(lock);
      continue;
    }
    ++busy_threads_;
    ++job->group->threads;
    wake_thread();
    download(*job, lock);
    --busy_threads_;
    --job->group->threads;
    retire_if_done(*job->group);
  }
} catch (...) {
  const Lock lock(mutex_);
  if (!failure_) failure_ = std::current_exception();
  throw;
}

// A new group is the cheapest way to one more connection, since it needs no memory for looking ahead.
std::optional<Downloads::Job> Downloads::take_job() {
  if (busy_threads_ >= limit()) return std::nullopt;
  std::optional<Job> job = take_idle_range(/*may_borrow=*/false);
  if (!job && admit()) job = take_idle_range(/*may_borrow=*/false);
  return job ? job : take_idle_range(/*may_borrow=*/true);
}

std::optional<Downloads::Job> Downloads::take_idle_range(bool may_borrow) {
  for (Group* group : downloading_) {
    if (group->idle.empty()) continue;
    const std::uint32_t range = group->idle.begin()->second;
    if (!grant(*group, group->ranges[range].next_block, may_borrow)) continue;
    group->idle.erase(group->idle.begin());
    if (group->ranges[range].next_block == group->layout.ranges[range].first_block) --unstarted_ranges_;
    return Job{group, range};
  }
  return std::nullopt;
}

bool Downloads::admit() {
  if (admitted_ == plan_.groups.size()) return false;
  const DownloadPlan::Group& next = plan_.groups[admitted_];
  // A group whose reads could not run yet would only take memory from those that can.
  const bool could_run = (next.arena_bytes == 0 || arena_in_use_ < plan_.arena_bytes) &&
                         (!next.joining.is_streamed ||
                          streamed_ < plan_.readers + (plan_.needs_more_readers ? plan_.threads : 0));
  if (!could_run || next.blocks > unreserved_blocks_ || std::ssize(downloading_) >= limit()) return false;
  unreserved_blocks_ -= next.blocks;
  arena_in_use_ += next.arena_bytes;
  streamed_ += next.joining.is_streamed ? 1 : 0;
  downloading_.push_back((groups_[admitted_] = std::make_unique<Group>(plan_, admitted_)).get());
  ++admitted_;
  return true;
}

// Gives memory to `block` and to all that are due before it. Returns false if there is too little.
bool Downloads::grant(Group& group, std::uint32_t block, bool may_borrow) {
  const std::uint32_t turn = group.layout.blocks[block].turn;
  if (turn < group.granted) return true;
  const std::int64_t held = group.held + turn + 1 - group.granted;
  const std::int64_t loan = std::max<std::int64_t>(held - group.plan.blocks, 0) - group.borrowed();
  if (loan > (may_borrow ? unreserved_blocks_ : 0)) return false;
  unreserved_blocks_ -= loan;
  group.held = held;
  group.granted = turn + 1;
  return true;
}

// Goes on with a range for as long as its blocks get memory.
void Downloads::download(const Job& job, Lock& lock) {
  Group& group = *job.group;
  const Group::Range& range = group.ranges[job.range];
  do {
    download_block(job, lock);
    if (range.next_block == group.layout.ranges[job.range].end_block) return;
  } while (!is_over_ && grant(group, range.next_block, /*may_borrow=*/true));
  group.park(job.range);
}

void Downloads::download_block(const Job& job, Lock& lock) {
  Group& group = *job.group;
  Group::Range& range = group.ranges[job.range];
  const Ranges::Range& planned = group.layout.ranges[job.range];
  const std::uint32_t number = range.next_block++;
  const Ranges::Block& bytes = group.layout.blocks[number];
  Group::Block& block = group.blocks[number];
  block.memory = free_memory_.back();
  free_memory_.pop_back();
  const bool is_wanted = block.uses > 0 && !range.failure;
  const bool asks = is_wanted && number >= range.asked_until;
  if (asks) {
    // With too many connections open, a request asks only for what it will not have to wait for.
    const bool may_wait = open_requests_++ < plan_.connections;
    range.asked_until = number + 1;
    while (range.asked_until < planned.end_block &&
           (may_wait || group.layout.blocks[range.asked_until].turn < group.granted))
      ++range.asked_until;
  }
  lock.unlock();
  const auto start = ConcurrencyLimit::Clock::now();
  try {
    if (asks) {
      const Ranges::Block& last = group.layout.blocks[range.asked_until - 1];
      range.file = plan_.files[planned.file]->open_in_store();
      range.request = range.file->stream(bytes.offset, last.offset + last.length - bytes.offset);
    }
    if (is_wanted)
      (range.request ? *range.request : *range.file)
          .read(bytes.offset, MutableBytes(block.memory, bytes.length));
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::kCancelled) throw;
    range.failure = std::current_exception();
  }
  const auto end = ConcurrencyLimit::Clock::now();
  const bool closes = range.next_block == range.asked_until;
  if (closes) {
    range.request.reset();
    range.file.reset();
  }
  lock.lock();
  open_requests_ -= closes ? 1 : 0;
  if (is_wanted) {
    limit_.count(bytes.length, asks, start, end);
    arrived_bytes_ += bytes.length;
    const double seconds = std::chrono::duration<double>(end - start).count();
    fast_bytes_ += static_cast<double>(bytes.length) >= seconds * kFastConnectionRate ? bytes.length : 0;
  }
  block.failure = range.failure;
  const std::vector<std::uint32_t> ready = mark_arrived(group, number);
  wake_thread();
  lock.unlock();
  for (const std::uint32_t read : ready) hooks_.on_ready(read);
  lock.lock();
}

// Returns the reads that have become ready.
std::vector<std::uint32_t> Downloads::mark_arrived(Group& group, std::uint32_t block) {
  group.blocks[block].has_arrived = true;
  group.arrival.notify_one();
  if (group.blocks[block].uses == 0) free_block(group, block);
  if (--group.blocks_left == 0) downloading_.remove(&group);
  std::vector<std::uint32_t> ready;
  for (const std::uint32_t read : std::exchange(group.blocks[block].waiting, {})) {
    if (--group.missing[read - group.plan.first_read] == 0) ready.push_back(read);
  }
  return ready;
}

void Downloads::release(Group& group, std::span<const Ranges::Use> uses) {
  for (const Ranges::Use& use : uses) {
    Group::Block& block = group.blocks[use.block];
    if (--block.uses == 0 && block.has_arrived) free_block(group, use.block);
  }
}

void Downloads::free_block(Group& group, std::uint32_t block) {
  free_memory_.push_back(group.blocks[block].memory);
  unreserved_blocks_ += group.borrowed() > 0 ? 1 : 0;
  --group.held;
  has_work_.notify_one();
}

void Downloads::retire_if_done(Group& group) {
  if (group.reads_left > 0 || group.blocks_left > 0 || group.threads > 0) return;
  unreserved_blocks_ += group.plan.blocks;
  arena_in_use_ -= group.plan.arena_bytes;
  streamed_ -= group.plan.joining.is_streamed ? 1 : 0;
  groups_.erase(std::uint32_t{group.number});
  has_work_.notify_one();
}

class Downloads::Lease::File final : public InputFile {
 public:
  File(Lease& lease, std::uint32_t number) : lease_(lease), number_(number) {}

  [[nodiscard]] const Entry& entry() const override { return stored().entry(); }

  void read(std::int64_t offset, MutableBytes out) const override {
    while (!out.empty()) {
      const Bytes held = lease_.bytes_at(number_, offset);
      if (held.empty()) return stored().read(offset, out);
      const std::size_t count = std::min(held.size(), out.size());
      std::copy_n(held.begin(), count, out.begin());
      offset += static_cast<std::int64_t>(count);
      out = out.subspan(count);
    }
  }

  [[nodiscard]] std::unique_ptr<InputFile> stream(std::int64_t offset, std::int64_t length) const override {
    return lease_.find(number_, offset) == lease_.uses_.end() ? stored().stream(offset, length) : nullptr;
  }

 private:
  [[nodiscard]] const InputFile& stored() const {
    if (!stored_) stored_ = lease_.downloads_.plan_.files[number_]->open_in_store();
    return *stored_;
  }

  Lease& lease_;
  std::uint32_t number_;
  mutable std::shared_ptr<const InputFile> stored_;
};

Downloads::Lease::Lease(Downloads& downloads, std::uint32_t read) : downloads_(downloads) {
  const Lock lock(downloads.mutex_);
  group_ = downloads.groups_.at(downloads.plan_.reads[read].group).get();
  const std::vector<Ranges::Use>& uses = group_->layout.uses;
  const auto read_of = [](const Ranges::Use& use) { return use.piece.read; };
  uses_ = {std::ranges::lower_bound(uses, read, {}, read_of),
           std::ranges::upper_bound(uses, read, {}, read_of)};
}

Downloads::Lease::~Lease() {
  const Lock lock(downloads_.mutex_);
  downloads_.release(*group_, uses_);
  --group_->reads_left;
  downloads_.retire_if_done(*group_);
}

std::shared_ptr<const InputFile> Downloads::Lease::open(const FileRef& file) {
  const auto use = std::ranges::find(uses_, file.identity(), [&](const Ranges::Use& other) {
    return downloads_.plan_.files[other.piece.file]->identity();
  });
  return use == uses_.end() ? nullptr : std::make_shared<File>(*this, use->piece.file);
}

std::span<const Ranges::Use>::iterator Downloads::Lease::find(std::uint32_t file, std::int64_t offset) const {
  return std::ranges::find_if(uses_, [&](const Ranges::Use& use) {
    return use.piece.file == file && use.piece.offset <= offset && offset < use.piece.end();
  });
}

Bytes Downloads::Lease::bytes_at(std::uint32_t file, std::int64_t offset) {
  const auto use = find(file, offset);
  if (use == uses_.end()) return {};
  const Group::Block& block = group_->blocks[use->block];
  const Bytes::size_type skipped = offset - group_->layout.blocks[use->block].offset;
  const Bytes::size_type count = use->piece.end() - offset;
  if (group_->plan.joining.is_streamed && (use != uses_.begin() || !has_arrived_)) {
    Lock lock(downloads_.mutex_);
    downloads_.release(*group_, {uses_.begin(), use});
    uses_ = {use, uses_.end()};
    has_arrived_ = false;
    while (!group_->arrival.wait_for(lock, kStopCheck, [&] { return block.has_arrived; })) {
      StopScope::throw_if_stopped();
      if (downloads_.failure_) std::rethrow_exception(downloads_.failure_);
    }
    has_arrived_ = true;
  }
  if (block.failure) std::rethrow_exception(block.failure);
  return {block.memory + skipped, count};
}

}  // namespace tensorferry
