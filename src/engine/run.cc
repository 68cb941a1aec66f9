#include "engine/run.h"

#include <algorithm>
#include <cfenv>
#include <condition_variable>
#include <deque>
#include <list>
#include <thread>

#include "core/error.h"
#include "core/stop.h"
#include "core/text.h"
#include "engine/arena.h"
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
  std::shared_ptr<Spill> spill;
  std::vector<std::size_t> slots;  // the slots that wait for this read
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

class Executor {
 public:
  Executor(Sink& sink, const Plan& plan, const Resources& resources, const DamageHandler& on_damage,
           const UnitHandler& on_written)
      : sink_(sink),
        plan_(plan),
        resources_(resources),
        on_damage_(on_damage),
        on_written_(on_written),
        arena_(plan.arena_bytes),
        losses_(sink.tensors().size()) {}

  std::vector<Loss> run() {
    {
      std::vector<std::jthread> threads;
      guarded([&] {
        const auto most = static_cast<int>(plan_.order.size());
        for (int i = 0; i < std::min(sink_.writers(), most); ++i)
          threads.emplace_back([this] { guarded([&] { serve_writes(); }); });
        for (int i = 0; i < plan_.readers; ++i)
          threads.emplace_back([this] { guarded([&] { serve_reads(); }); });
        for (int i = 0; i < plan_.budget.threads; ++i)
          threads.emplace_back([this] { guarded([&] { compute(); }); });
      });
    }
    if (failure_) std::rethrow_exception(failure_);
    return std::move(losses_);
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Task {
    BatchesInFlight::iterator running;
    std::size_t index;  // the index of a read or a slot
  };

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
    can_write_.notify_all();
  }

  [[nodiscard]] bool is_over() const {
    return failure_ || (next_batch_ == plan_.batches.size() && in_flight_.empty());
  }

  // Finishes work before it starts more, which keeps few buffers in use and keeps them in the cache.
  void compute() {
    // A caller's thread may flush subnormals to zero, and new threads inherit that.
    std::fesetenv(FE_DFL_ENV);
    const Arena window(plan_.budget.window_bytes);
    // A thread that waits for a network cannot encode.
    const bool reads = plan_.readers <= plan_.budget.threads;
    for (Lock lock(mutex_); !is_over();) {
      throw_if_cancelled(resources_.cancel);
      // Writes into memory take turns in the kernel, so one thread keeps them going and the rest compute.
      const bool can_write = sink_.writers() == 0 && !to_write_.empty();
      if (can_write && writing_ == 0) {
        write(lock);
      } else if (!to_encode_.empty()) {
        encode(pop(to_encode_), lock);
      } else if (reads && !to_read_.empty()) {
        read(pop(to_read_), window.all(), lock);
      } else if (!reads || !start_batch(lock)) {
        can_write ? write(lock) : can_compute_.wait(lock);
      }
    }
  }

  void serve_reads() {
    std::fesetenv(FE_DFL_ENV);
    const Arena window(plan_.reader_window_bytes);
    for (Lock lock(mutex_); !is_over();) {
      if (!to_read_.empty()) {
        read(pop(to_read_), window.all(), lock);
      } else if (!start_batch(lock)) {
        can_compute_.wait(lock);
      }
    }
  }

  static Task pop(std::deque<Task>& queue) {
    const Task task = queue.front();
    queue.pop_front();
    return task;
  }

  bool start_batch(Lock& lock) {
    // A spilled chunk is shared through a table, which batches must enter and leave in their order.
    if (next_batch_ == plan_.batches.size() || (starting_ > 0 && !plan_.spilled.empty())) return false;
    const Batch& batch = plan_.batches[next_batch_];
    std::byte* memory = arena_.take(batch.bytes);
    if (memory == nullptr) return false;
    ++next_batch_;
    ++starting_;
    const auto running = in_flight_.insert(in_flight_.end(), {&batch, memory});
    lock.unlock();
    lay_out(*running);
    lock.lock();
    --starting_;
    for (std::size_t i = 0; i < running->reads.size(); ++i) to_read_.push_back({running, i});
    for (std::size_t i = 0; i < running->slots.size(); ++i) {
      if (running->slots[i].reads_left == 0) to_encode_.push_back({running, i});
    }
    can_compute_.notify_all();
    return true;
  }

  void lay_out(BatchInFlight& running) {
    std::map<std::pair<ChunkId, std::int64_t>, std::size_t> shared;
    Transfers transfers;
    std::byte* unused = running.memory;
    for (const std::uint32_t number :
         std::span(plan_.order).subspan(running.batch->first, running.batch->count)) {
      const Unit unit = sink_.unit(number);
      std::byte* buffer = unit.memory != nullptr ? unit.memory : unused;
      running.slots.push_back({number, MutableBytes(buffer, unit.bytes), payload_of(sink_, unit)});
      for (const Segment& segment : unit.segments) {
        if (segment.box.shape == segment.layout) continue;
        std::fill_n(buffer + segment.offset,
                    volume(segment.layout) * size_of(sink_.tensors()[segment.tensor].dtype()), std::byte{0});
      }
      for (const ChunkRead& chunk_read : reads_of(sink_, unit, plan_.spilled, transfers)) {
        const ChunkId chunk(chunk_read.source, chunk_read.chunk);
        const std::optional<std::int64_t> read_key =
            is_read_whole(chunk_read.source, plan_.spilled) ? 0 : chunk_read.read_key;
        const std::size_t index =
            read_key ? shared.try_emplace({chunk, *read_key}, running.reads.size()).first->second
                     : running.reads.size();
        if (index == running.reads.size()) running.reads.push_back({{}, spill_of(chunk)});
        running.reads[index].slots.push_back(running.slots.size() - 1);
        ++running.slots.back().reads_left;
        for (Transfer& transfer : chunk_read.transfers)
          running.reads[index].transfers.emplace_back(std::move(transfer)).buffer = buffer;
      }
      unused += footprint_of(unit);
    }
    for (const ChunkId& chunk : running.batch->last_uses) spills_.erase(chunk);
    running.slots_left = running.slots.size();
  }

  std::shared_ptr<Spill> spill_of(const ChunkId& chunk) {
    if (!plan_.spilled.contains(chunk.first)) return nullptr;
    std::shared_ptr<Spill>& spill = spills_[chunk];
    if (!spill) spill = std::make_shared<Spill>(*chunk.first, chunk.second, 1, resources_.scratch);
    return spill;
  }

  // Performs `read`. Returns the Error if the chunk is damaged and on_damage_ is set, and otherwise throws
  // it.
  std::optional<Error> fetch(Read& read, MutableBytes window) const {
    const ChunkId chunk(read.transfers.front().source, read.transfers.front().chunk);
    const auto decode = [&] {
      return std::make_unique<StoppableReader>(chunk.first->open(chunk.second), resources_.cancel);
    };
    try {
      with_second_read([&] {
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
      if (to_write_.empty() || (sink_.is_ordered() && to_write_.begin()->first != units_done_)) {
        can_write_.wait(lock);
      } else {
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
    if (!slot.dropped) sink_.write(slot.number, slot.encoded);
    if (!slot.dropped && on_written_) on_written_(slot.number, slot.losses);
    lock.lock();
    --writing_;
    ++units_done_;
    bytes_done_ += slot.payload;
    if (resources_.progress) resources_.progress(bytes_done_, plan_.bytes);
    if (--task.running->slots_left > 0) return;
    arena_.give_back(task.running->memory);
    in_flight_.erase(task.running);
    can_compute_.notify_all();
  }

  Sink& sink_;
  const Plan& plan_;
  const Resources& resources_;
  const DamageHandler& on_damage_;
  const UnitHandler& on_written_;
  std::map<ChunkId, std::shared_ptr<Spill>> spills_;

  std::atomic<bool> has_failed_ = false;

  // Guards all members below.
  std::mutex mutex_;
  std::condition_variable can_compute_;
  std::condition_variable can_write_;
  Arena arena_;
  std::size_t next_batch_ = 0;
  int starting_ = 0;
  int writing_ = 0;
  BatchesInFlight in_flight_;
  std::deque<Task> to_read_;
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
  if (!plan.spilled.empty()) allow_many_open_files();
  return Executor(sink, plan, resources, on_damage, on_written).run();
}

}  // namespace tensorferry
