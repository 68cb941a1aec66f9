#include "engine/run.h"

#include <algorithm>
#include <cfenv>
#include <condition_variable>
#include <deque>
#include <list>
#include <set>
#include <thread>

#include "core/error.h"
#include "core/stop.h"
#include "core/text.h"
#include "engine/arena.h"
#include "engine/downloads.h"
#include "engine/spill.h"
#include "store/machine.h"
#include "view/gather.h"

namespace tensorferry {
namespace {

// One chunk may take seconds to decode, so the reads themselves check for cancellation.
class StoppableReader final : public ChunkReader {
 public:
  StoppableReader(std::unique_ptr<ChunkReader> reader, const std::atomic<bool>* cancel)
      : reader_(std::move(reader)), cancel_(cancel) {}

  void read(std::int64_t offset, MutableBytes out) override {
    throw_if_cancelled(cancel_);
    reader_->read(offset, out);
  }
  void expect(std::int64_t offset, std::int64_t length) override { reader_->expect(offset, length); }
  void finish() override { reader_->finish(); }

 private:
  std::unique_ptr<ChunkReader> reader_;
  const std::atomic<bool>* cancel_;
};

// A unit in flight.
struct Slot {
  std::int64_t number;
  MutableBytes buffer;
  std::int64_t payload;
  Bytes encoded;
  std::size_t reads_left = 0;
  bool dropped = false;
  std::map<std::size_t, Loss> losses;
};

struct Read {
  Transfers transfers;
  std::vector<std::size_t> slots;  // the slots that wait for this read
  std::shared_ptr<Spill> spill;
  DownloadPlan::Wait wait;
};

// A batch in flight. A unit is encoded only after all its own reads have passed their checksums.
struct BatchInFlight {
  const Batch* batch;
  std::byte* memory;
  std::vector<Slot> slots;
  std::vector<Read> reads;
  std::size_t slots_left = 0;
};
using BatchesInFlight = std::list<BatchInFlight>;

DownloadPlan plan_stoppably(const Sink& sink, const Plan& plan, const Resources& resources) {
  const StopScope on_cancel(resources.cancel);
  return plan_downloads(sink, plan);
}

class Executor {
 public:
  Executor(Sink& sink, const Plan& plan, const Resources& resources, const DamageHandler& on_damage,
           const UnitHandler& on_written)
      : sink_(sink),
        plan_(plan),
        resources_(resources),
        on_damage_(on_damage),
        on_written_(on_written),
        download_plan_(plan_stoppably(sink, plan, resources)),
        arena_(plan.arena_bytes),
        write_limit_(plan.budget.threads, plan.writers),
        is_started_(plan.batches.size()),
        stages_(download_plan_.reads.size()),
        losses_(sink.tensors().size()) {}

  std::vector<Loss> run() {
    {
      std::vector<std::jthread> threads;
      guarded([&] {
        if (!download_plan_.reads.empty()) start_downloads();
        const auto most = static_cast<int>(plan_.order.size());
        for (int i = 0; i < std::min(plan_.writers, most); ++i)
          threads.emplace_back([this] { guarded([&] { serve_writes(); }); });
        for (int i = 0; i < download_plan_.readers; ++i)
          threads.emplace_back([this] { guarded([&] { serve_reads(); }); });
        for (int i = 0; i < plan_.budget.threads; ++i)
          threads.emplace_back([this] { guarded([&] { compute(); }); });
      });
    }
    if (downloads_ && plan_.link != nullptr)
      plan_.link->has_fast_connections = downloads_->has_fast_connections();
    downloads_.reset();
    if (failure_) std::rethrow_exception(failure_);
    return std::move(losses_);
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Task {
    BatchesInFlight::iterator running;
    std::size_t index;  // the index of a read or a slot
  };

  // Says how far one of the download plan's reads has come.
  enum class Stage : std::uint8_t { kDownloading, kReady, kDone };

  template <class Work>
  void guarded(Work work) {
    const StopScope on_cancel(resources_.cancel);
    const StopScope on_failure(&has_failed_);
    try {
      work();
    } catch (...) {
      const Lock lock(mutex_);
      if (!failure_) failure_ = std::current_exception();
      has_failed_ = true;
    }
    can_compute_.notify_all();
    can_read_.notify_all();
    can_write_.notify_all();
  }

  void start_downloads() {
    const Downloads::Hooks hooks{[this](const std::function<void()>& work) { guarded(work); },
                                 [this](std::uint32_t read) {
                                   const Lock lock(mutex_);
                                   advance(read, Stage::kReady);
                                 }};
    downloads_.emplace(download_plan_, hooks);
  }

  [[nodiscard]] bool is_over() const {
    return failure_ || (next_batch_ == plan_.batches.size() && in_flight_.empty());
  }

  // Finishes work before it starts more, which keeps few buffers in use and keeps them in the cache.
  void compute() {
    // A caller's thread may flush subnormals to zero, and new threads inherit that.
    std::fesetenv(FE_DFL_ENV);
    const Arena window(plan_.budget.window_bytes);
    for (Lock lock(mutex_); !is_over();) {
      throw_if_cancelled(resources_.cancel);
      // Writes into memory take turns in the kernel, so one thread keeps them going and the rest compute.
      const bool can_write = sink_.writers() == 0 && !to_write_.empty();
      if (can_write && writing_ == 0) {
        write(lock);
      } else if (!to_encode_.empty()) {
        encode(pop(to_encode_), lock);
      } else if (!to_read_.empty()) {
        read(pop(to_read_), window.all(), lock);
      } else if (download_plan_.needs_more_readers && !to_read_slowly_.empty()) {
        read(pop(to_read_slowly_), window.all(), lock);
      } else if (!start_batch(lock)) {
        can_write ? write(lock) : can_compute_.wait(lock);
      }
    }
  }

  // A thread that waits for a network cannot encode, so such reads have threads of their own.
  void serve_reads() {
    std::fesetenv(FE_DFL_ENV);
    const Arena window(download_plan_.reader_window_bytes);
    for (Lock lock(mutex_); !is_over();) {
      if (!to_read_slowly_.empty()) {
        read(pop(to_read_slowly_), window.all(), lock);
      } else if (!start_batch(lock)) {
        can_read_.wait(lock);
      }
    }
  }

  static Task pop(std::deque<Task>& queue) {
    const Task task = queue.front();
    queue.pop_front();
    return task;
  }

  // Returns the batch to start next, as an index into the download plan's. One that downloads starts when its
  // first data is there. Out of turn, it starts only if it will then wait for no other batch's buffers.
  [[nodiscard]] std::optional<std::size_t> choose_batch() const {
    using Order = DownloadPlan::Order;
    for (const std::size_t place : with_data_) {
      if (place == next_batch_ || download_plan_.order == Order::kAny) return place;
      if (download_plan_.order == Order::kStrict) break;
      const DownloadPlan::Batch& batch = download_plan_.batches[place];
      if ((!batch.follows || is_started_[place - 1]) && downloads_->is_admitted(batch.last_group))
        return place;
    }
    if (next_batch_ == plan_.batches.size() || !to_read_slowly_.empty()) return std::nullopt;
    const bool downloads = download_plan_.batches[next_batch_].last_group != DownloadPlan::kNone;
    return downloads ? std::nullopt : std::optional(next_batch_);
  }

  bool start_batch(Lock& lock) {
    // A spilled chunk is shared through a table, which batches must enter and leave in their order.
    const std::optional<std::size_t> place =
        starting_ > 0 && !plan_.spilled.empty() ? std::nullopt : choose_batch();
    if (!place) return false;
    const DownloadPlan::Batch& downloaded = download_plan_.batches[*place];
    const Batch& batch = plan_.batches[downloaded.number];
    std::byte* memory = arena_.take(batch.bytes);
    if (memory == nullptr) return false;
    with_data_.erase(*place);
    is_started_[*place] = true;
    while (next_batch_ < is_started_.size() && is_started_[next_batch_]) ++next_batch_;
    ++starting_;
    const auto running = in_flight_.insert(in_flight_.end(), {&batch, memory});
    lock.unlock();
    lay_out(*running, downloaded);
    lock.lock();
    --starting_;
    for (std::size_t i = 0; i < running->reads.size(); ++i) queue_read({running, i});
    for (std::size_t i = 0; i < running->slots.size(); ++i) {
      if (running->slots[i].reads_left == 0) to_encode_.push_back({running, i});
    }
    can_compute_.notify_all();
    can_read_.notify_one();
    return true;
  }

  void lay_out(BatchInFlight& running, const DownloadPlan::Batch& downloaded) {
    std::byte* unused = running.memory;
    const auto add_slot = [&](std::uint32_t number, const Unit& unit) {
      std::byte* buffer = unit.memory != nullptr ? unit.memory : unused;
      running.slots.push_back({number, MutableBytes(buffer, unit.bytes), payload_of(sink_, unit)});
      for (const Segment& segment : unit.segments) {
        if (segment.box.shape == segment.layout) continue;
        std::fill_n(buffer + segment.offset,
                    volume(segment.layout) * size_of(sink_.tensors()[segment.tensor].dtype()), std::byte{0});
      }
      unused += footprint_of(unit);
      return buffer;
    };
    for (BatchRead& read : reads_of_batch(sink_, plan_.units_of(*running.batch), plan_.spilled, add_slot)) {
      for (const std::size_t slot : read.units) ++running.slots[slot].reads_left;
      const ChunkId chunk(read.transfers.front().source, read.transfers.front().chunk);
      const DownloadPlan::Wait wait =
          downloaded.waits.empty() ? DownloadPlan::Wait() : downloaded.waits[running.reads.size()];
      running.reads.push_back({std::move(read.transfers), std::move(read.units), spill_of(chunk), wait});
    }
    for (const ChunkId& chunk : running.batch->last_uses) spills_.erase(chunk);
    running.slots_left = running.slots.size();
  }

  // Puts a read into the queue of the threads that should run it, or aside until its data is there.
  void queue_read(const Task& task) {
    const Read& read = task.running->reads[task.index];
    const auto [awaited, is_follower] = read.wait;
    bool is_slow = download_plan_.readers > 0 && read.transfers.front().source->is_remote();
    if (awaited != DownloadPlan::kNone) {
      if (stages_[awaited] < (is_follower ? Stage::kDone : Stage::kReady))
        return awaiting_[awaited].push_back(task);
      is_slow = is_slow && !is_follower &&
                download_plan_.groups[download_plan_.reads[awaited].group].joining.is_streamed;
    }
    (is_slow ? to_read_slowly_ : to_read_).push_back(task);
    if (is_slow) can_read_.notify_one();
  }

  void advance(std::uint32_t read, Stage stage) {
    stages_[read] = stage;
    const std::size_t batch = download_plan_.reads[read].batch;
    if (!is_started_[batch]) with_data_.insert(batch);
    if (stage == Stage::kReady) can_compute_.notify_one();
    const auto waiting = awaiting_.extract(read);
    if (waiting.empty()) return;
    for (const Task& task : waiting.mapped()) queue_read(task);
    if (stage == Stage::kDone) can_compute_.notify_all();
  }

  std::shared_ptr<Spill> spill_of(const ChunkId& chunk) {
    if (!plan_.spilled.contains(chunk.first)) return nullptr;
    std::shared_ptr<Spill>& spill = spills_[chunk];
    if (!spill) spill = std::make_shared<Spill>(*chunk.first, chunk.second, 1, resources_.scratch);
    return spill;
  }

  static bool is_downloaded_ahead(const Read& read) {
    return read.wait.read != DownloadPlan::kNone && !read.wait.is_follower;
  }

  // Performs `read`. Returns the Error if the chunk is damaged and on_damage_ is set, and otherwise throws
  // it.
  std::optional<Error> fetch(Read& read, MutableBytes window) {
    const ChunkId chunk(read.transfers.front().source, read.transfers.front().chunk);
    const auto decode = [&] {
      return std::make_unique<StoppableReader>(chunk.first->open(chunk.second), resources_.cancel);
    };
    bool is_downloaded = is_downloaded_ahead(read);
    try {
      with_second_read([&] {
        // The second read goes to the store.
        std::optional<Downloads::Lease> lease;
        std::optional<Downloads::Scope> scope;
        if (std::exchange(is_downloaded, false)) scope.emplace(lease.emplace(*downloads_, read.wait.read));
        for (Transfer& transfer : read.transfers) transfer.loss = {};
        // A spill keeps a chunk only once it has passed its checksum.
        const std::unique_ptr<ChunkReader> reader =
            read.spill ? read.spill->open(chunk.second, window, decode) : decode();
        gather(read.transfers, *reader, window);
      });
      return std::nullopt;
    } catch (const Error& error) {
      if (error.kind() == Error::Kind::kCancelled) throw;
      if (on_damage_ && error.kind() == Error::Kind::kDamaged) return error;
      throw about("cannot read " + printable(chunk.first->name()), error);
    }
  }

  static Slot& slot_of(BatchInFlight& running, const Transfer& transfer) {
    return *std::ranges::find(running.slots, transfer.buffer,
                              [](const Slot& slot) { return slot.buffer.data(); });
  }

  void read(const Task& task, MutableBytes window, Lock& lock) {
    BatchInFlight& running = *task.running;
    Read read = std::move(running.reads[task.index]);
    lock.unlock();
    const std::optional<Error> damage = fetch(read, window);
    read.spill.reset();
    lock.lock();
    if (is_downloaded_ahead(read)) advance(read.wait.read, Stage::kDone);
    for (const Transfer& transfer : read.transfers) {
      losses_[transfer.tag] += transfer.loss;
      if (on_written_ && transfer.loss.values > 0)
        slot_of(running, transfer).losses[transfer.tag] += transfer.loss;
      if (!damage) continue;
      on_damage_(transfer.tag, *damage);
      slot_of(running, transfer).dropped = true;
    }
    const std::size_t before = to_encode_.size();
    for (const std::size_t slot : read.slots) {
      if (--running.slots[slot].reads_left == 0) to_encode_.push_back({task.running, slot});
    }
    if (to_encode_.size() > before) can_compute_.notify_all();
  }

  void encode(const Task& task, Lock& lock) {
    Slot& slot = task.running->slots[task.index];
    lock.unlock();
    if (!slot.dropped) slot.encoded = sink_.encode(slot.number, slot.buffer);
    lock.lock();
    to_write_.emplace(task.running->batch->first + task.index, task);
    can_write_.notify_one();
  }

  void serve_writes() {
    for (Lock lock(mutex_); !is_over();) {
      if (to_write_.empty() || (sink_.is_ordered() && to_write_.begin()->first != units_done_) ||
          (sink_.is_remote() && writing_ >= write_limit_.value())) {
        can_write_.wait(lock);
      } else {
        // The limit may have risen.
        if (sink_.is_remote() && to_write_.size() > 1) can_write_.notify_one();
        write(lock);
      }
    }
  }

  void write(Lock& lock) {
    throw_if_cancelled(resources_.cancel);
    const Task task = to_write_.extract(to_write_.begin()).mapped();
    const Slot& slot = task.running->slots[task.index];
    ++writing_;
    lock.unlock();
    const auto start = ConcurrencyLimit::Clock::now();
    if (!slot.dropped) sink_.write(slot.number, slot.encoded);
    const auto end = ConcurrencyLimit::Clock::now();
    if (!slot.dropped && on_written_) on_written_(slot.number, slot.losses);
    lock.lock();
    --writing_;
    if (sink_.is_remote()) write_limit_.count(std::ssize(slot.encoded), /*is_request=*/true, start, end);
    ++units_done_;
    bytes_done_ += slot.payload;
    if (resources_.progress) resources_.progress(bytes_done_, plan_.bytes);
    if (--task.running->slots_left > 0) return;
    arena_.give_back(task.running->memory);
    in_flight_.erase(task.running);
    can_compute_.notify_all();
    can_read_.notify_one();
  }

  Sink& sink_;
  const Plan& plan_;
  const Resources& resources_;
  const DamageHandler& on_damage_;
  const UnitHandler& on_written_;
  const DownloadPlan download_plan_;
  std::optional<Downloads> downloads_;
  std::map<ChunkId, std::shared_ptr<Spill>> spills_;

  std::atomic<bool> has_failed_ = false;

  // Guards all members below.
  std::mutex mutex_;
  std::condition_variable can_compute_;
  std::condition_variable can_read_;
  std::condition_variable can_write_;
  Arena arena_;
  ConcurrencyLimit write_limit_;  // applies if the sink is remote
  std::vector<bool> is_started_;
  std::size_t next_batch_ = 0;       // the first that has not started
  std::set<std::size_t> with_data_;  // those that have not started, and have a read that is ready
  std::vector<Stage> stages_;
  std::map<std::uint32_t, std::vector<Task>> awaiting_;  // keyed by the downloaded read that they wait for
  int starting_ = 0;
  int writing_ = 0;
  BatchesInFlight in_flight_;
  std::deque<Task> to_read_;
  std::deque<Task> to_read_slowly_;  // reads that wait for the network as they go
  std::deque<Task> to_encode_;
  std::map<std::size_t, Task> to_write_;  // keyed by position in the plan's order
  std::size_t units_done_ = 0;
  std::int64_t bytes_done_ = 0;
  std::vector<Loss> losses_;
  std::exception_ptr failure_;
};

}  // namespace

std::vector<Loss> run(Sink& sink, const Plan& plan, const Resources& resources,
                      const DamageHandler& on_damage, const UnitHandler& on_written) {
  if (!plan.spilled.empty() || plan.download_bytes + plan.sink_bytes > 0) allow_many_open_files();
  const StopScope on_cancel(resources.cancel);
  const Arena lent(plan.sink_bytes);
  std::vector<Loss> losses;
  sink.with_memory(lent.all(), plan.bytes,
                   [&] { losses = Executor(sink, plan, resources, on_damage, on_written).run(); });
  return losses;
}

}  // namespace tensorferry
