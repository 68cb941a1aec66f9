#include "format/decoder_memory.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "core/box.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kUsualBytes = 2 * kMiB;
constexpr std::int64_t kAllowanceBytes = 16 * kMiB;

std::mutex mutex;
std::condition_variable freed;
std::int64_t held = 0;
thread_local std::int64_t held_here = 0;

// A forked child has none of the threads that held memory or waited for it.
[[maybe_unused]] const int kDecodersAtFork = ::pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                                                              [] {
                                                                held = held_here;
                                                                new (&freed) std::condition_variable();
                                                                mutex.unlock();
                                                              });

}  // namespace

DecoderMemory::DecoderMemory(std::int64_t bytes) : extra_(std::max<std::int64_t>(bytes - kUsualBytes, 0)) {
  if (is_usual()) return;
  std::unique_lock lock(mutex);
  // A thread that reads two arrays at once must not wait for itself.
  freed.wait(lock, [&] { return held == 0 || held_here > 0 || held + extra_ <= kAllowanceBytes; });
  held += extra_;
  held_here += extra_;
}

DecoderMemory::~DecoderMemory() {
  if (is_usual()) return;
  const std::scoped_lock lock(mutex);
  held -= extra_;
  held_here -= extra_;
  freed.notify_all();
}

}  // namespace tensorferry
