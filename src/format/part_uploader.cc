#include "format/part_uploader.h"

#include <algorithm>

#include "core/stop.h"
#include "core/stopwatch.h"

namespace tensorferry {
namespace {

constexpr std::chrono::milliseconds kStopCheck(50);
// A part that goes at this share of the best rate shows that the link has room, and one below the other share
// that it is crowded, or that the store throttles.
constexpr double kRoomyShare = 0.7;
constexpr double kCrowdedShare = 0.35;

}  // namespace

PartUploader::PartUploader(Staging& staging, MutableBytes memory, std::int64_t buffer_bytes, int in_flight)
    : staging_(staging),
      buffer_bytes_(buffer_bytes),
      buffers_(std::ssize(memory) / buffer_bytes),
      first_limit_(std::max(in_flight, 1)),
      limit_(first_limit_) {
  for (std::int64_t i = buffers_; i-- > 0;) free_.push_back(&memory[i * buffer_bytes]);
}

PartUploader::~PartUploader() {
  {
    const Lock lock(mutex_);
    is_stopped_ = true;
  }
  has_work_.notify_all();
}

void PartUploader::wait_until(Lock& lock, const std::function<bool()>& is_met) {
  while (!failure_ && !is_met()) {
    has_progress_.wait_for(lock, kStopCheck);
    if (!failure_) StopScope::throw_if_stopped();
  }
  if (failure_) std::rethrow_exception(failure_);
}

// Two parts wait for their turn at most, so memory that the link cannot use stays untouched.
MutableBytes PartUploader::take_buffer() {
  Lock lock(mutex_);
  wait_until(lock, [&] { return !free_.empty() && in_flight_ + std::ssize(queue_) < limit_ + 2; });
  const MutableBytes buffer(free_.back(), buffer_bytes_);
  free_.pop_back();
  return buffer;
}

void PartUploader::send(const Part& part) {
  Lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  Upload& upload = uploads_[part.object];
  if (!upload.file)
    upload.file = staging_.create(part.object->name, part.is_last ? std::ssize(part.bytes) : 0);
  ++upload.parts_under_way;
  upload.has_last_part = part.is_last;
  queue_.push_back(part);
  if (first_limit_ == 1) return upload_next(lock);
  if (std::ssize(threads_) < in_flight_ + std::ssize(queue_)) threads_.emplace_back([this] { serve(); });
  has_work_.notify_one();
}

void PartUploader::drain() {
  Lock lock(mutex_);
  wait_until(lock, [&] { return uploads_.empty(); });
}

// A stop of the job reaches these threads through the destructor.
void PartUploader::serve() {
  const StopScope on_stop(&is_stopped_);
  try {
    for (Lock lock(mutex_); !is_stopped_;) {
      queue_.empty() || in_flight_ >= limit_ ? has_work_.wait(lock) : upload_next(lock);
    }
  } catch (...) {
    const Lock lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
    is_stopped_ = true;
    has_progress_.notify_all();
  }
}

void PartUploader::upload_next(Lock& lock) {
  const Part part = queue_.front();
  queue_.pop_front();
  Upload& upload = uploads_.at(part.object);
  ++in_flight_;
  lock.unlock();
  const Stopwatch watch;
  upload.file->write(part.offset, part.bytes);
  const double seconds = watch.seconds();
  lock.lock();
  if (!part.is_last) adapt(static_cast<double>(part.bytes.size()) / seconds);
  free_.push_back(part.bytes.data());
  if (--upload.parts_under_way == 0 && upload.has_last_part) {
    has_progress_.notify_all();
    lock.unlock();
    upload.file->finish();
    part.object->is_finished = true;
    lock.lock();
    uploads_.erase(part.object);
  }
  --in_flight_;
  has_progress_.notify_all();
  if (!queue_.empty()) has_work_.notify_one();
}

// While parts keep their speed, each one that ends lets two start, which doubles the limit in one round.
void PartUploader::adapt(double bytes_per_second) {
  best_rate_ = std::max(best_rate_, bytes_per_second);
  if (bytes_per_second < kCrowdedShare * best_rate_) {
    limit_ = std::max(limit_ - 1, (first_limit_ + 1) / 2);
  } else if (bytes_per_second > kRoomyShare * best_rate_ && in_flight_ >= limit_ && !queue_.empty()) {
    limit_ = std::min(limit_ + 1, kMostInFlight);
  }
}

}  // namespace tensorferry
