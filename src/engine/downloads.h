// Downloads the ranges of a DownloadPlan ahead of the reads that need them, on threads of its own.
//
// Groups are admitted in their order, and each then has the blocks of memory that its plan calls for. Within
// a group, blocks get their memory in the order in which they are due. So the next read of every admitted
// group gets its data whatever the others do. Memory that no group has reserved is lent to the oldest, for
// further connections. A connection whose next block has no memory yet stays open and waits.
#pragma once
#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "engine/arena.h"
#include "engine/concurrency.h"
#include "engine/download_plan.h"

namespace tensorferry {

// Downloads is safe to use from several threads at once. Reads go by their index in DownloadPlan::reads.
class Downloads {
  struct Group;
  using Lock = std::unique_lock<std::mutex>;

 public:
  struct Hooks {
    // Runs the work of a new thread, and catches what it throws.
    std::function<void(const std::function<void()>&)> run_thread;
    // Is told once that a read can start. All of its data is there, or the first block if it is streamed.
    std::function<void(std::uint32_t read)> on_ready;
  };

  // Starts the downloads. `downloads` must outlive this object.
  Downloads(const DownloadPlan& downloads, Hooks hooks);
  Downloads(const Downloads&) = delete;
  // Waits for the blocks that are on their way, unless their threads have been stopped.
  ~Downloads();

  [[nodiscard]] bool is_admitted(std::uint32_t group) const { return group < admitted_; }

  [[nodiscard]] bool has_fast_connections();

  // Holds the blocks of one read, which is ready or else is the first and streamed, and frees them at its
  // end. One thread uses it.
  class Lease {
   public:
    Lease(Downloads& downloads, std::uint32_t read);
    Lease(const Lease&) = delete;
    ~Lease();

    // See PrefetchScope::open(). A failed download is thrown where its bytes are read, and bytes that were
    // not planned come from the store.
    [[nodiscard]] std::shared_ptr<const InputFile> open(const FileRef& file);

   private:
    class File;

    [[nodiscard]] std::span<const Ranges::Use>::iterator find(std::uint32_t file, std::int64_t offset) const;
    // Returns the bytes in memory from `offset` on, up to the end of their block. There may be none.
    [[nodiscard]] Bytes bytes_at(std::uint32_t file, std::int64_t offset);

    Downloads& downloads_;
    Group* group_;
    std::span<const Ranges::Use> uses_;  // those that still hold their blocks
    bool has_arrived_ = false;           // the first of them is known to be there
  };

  // Has the files that this thread opens read from a lease.
  class Scope final : public PrefetchScope {
   public:
    explicit Scope(Lease& lease) : lease_(lease) {}
    [[nodiscard]] std::shared_ptr<const InputFile> open(const FileRef& file) override {
      return lease_.open(file);
    }

   private:
    Lease& lease_;
  };

 private:
  struct Job {
    Group* group;
    std::uint32_t range;
  };

  void serve();
  [[nodiscard]] std::optional<Job> take_job();
  [[nodiscard]] std::optional<Job> take_idle_range(bool may_borrow);
  [[nodiscard]] bool admit();
  [[nodiscard]] bool grant(Group& group, std::uint32_t block, bool may_borrow);
  void download(const Job& job, Lock& lock);
  void download_block(const Job& job, Lock& lock);
  [[nodiscard]] std::vector<std::uint32_t> mark_arrived(Group& group, std::uint32_t block);
  void release(Group& group, std::span<const Ranges::Use> uses);
  void free_block(Group& group, std::uint32_t block);
  void retire_if_done(Group& group);
  void wake_thread();
  [[nodiscard]] int limit() const;

  const DownloadPlan& plan_;
  const Hooks hooks_;
  const Arena memory_;
  std::atomic<std::uint32_t> admitted_ = 0;

  // Guards all members below, and the groups but for the bytes of their blocks.
  std::mutex mutex_;
  std::condition_variable has_work_;
  ConcurrencyLimit limit_;
  std::map<std::uint32_t, std::unique_ptr<Group>> groups_;  // those that are admitted and not yet over
  std::list<Group*> downloading_;                           // those of them with blocks to come, oldest first
  std::vector<std::byte*> free_memory_;
  std::int64_t unreserved_blocks_;
  std::int64_t unstarted_ranges_ = 0;
  std::int64_t arena_in_use_ = 0;
  int streamed_ = 0;
  int busy_threads_ = 0;
  int open_requests_ = 0;
  std::int64_t arrived_bytes_ = 0;
  std::int64_t fast_bytes_ = 0;  // those of them that came at a fast connection's rate
  bool is_over_ = false;
  std::exception_ptr failure_;  // what has ended a thread
  std::vector<std::jthread> threads_;
};

}  // namespace tensorferry
