// Parallel loops over independent iterations.
#pragma once
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

namespace tensorferry {

// Runs loops so short that starting threads would take longer than running them.
class ThreadPool {
 public:
  // The caller counts as one of `threads`.
  ThreadPool(int threads, const std::atomic<bool>* cancel);
  ThreadPool(const ThreadPool&) = delete;
  ~ThreadPool();

  // Calls body(i) for each i below `count`. One loop runs at a time, and `body` does not throw. Throws Error
  // once `cancel` is set.
  void for_each(std::int64_t count, const std::function<void(std::int64_t)>& body);

 private:
  void help();
  void take_turns();

  const std::atomic<bool>* cancel_;
  const std::function<void(std::int64_t)>* body_ = nullptr;
  std::int64_t count_ = 0;
  std::atomic<std::int64_t> untaken_ = 0;
  std::atomic<std::int32_t> unfinished_ = 0;
  std::atomic<std::uint32_t> loops_ = 0;
  std::atomic<bool> is_over_ = false;
  std::vector<std::jthread> helpers_;
};

// Calls body(i) for each i below `count`. Rethrows the exception of the lowest i that threw.
void parallel_for(std::size_t count, int threads, const std::function<void(std::size_t)>& body);

}  // namespace tensorferry
