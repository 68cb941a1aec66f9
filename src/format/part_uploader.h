// Sends the parts of objects from a pool of buffers, on as many threads as the link rewards.
#pragma once
#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "store/staging.h"

namespace tensorferry {

// An object of a bucket that holds many units. They are durable only once it is finished.
struct StreamedObject {
  std::uint64_t number = 0;  // random, and part of the name
  std::string name;
  std::int64_t size = 0;
  std::atomic<bool> is_finished = false;
};

// One thread takes buffers, fills them and sends them. The destructor stops and drops the unfinished uploads.
class PartUploader {
 public:
  static constexpr int kMostInFlight = 128;

  struct Part {
    StreamedObject* object;
    std::int64_t offset;
    MutableBytes bytes;  // the start of a buffer
    bool is_last;
  };

  // `in_flight` is the number of parts to start with. If it is 1, send() itself uploads.
  PartUploader(Staging& staging, MutableBytes memory, std::int64_t buffer_bytes, int in_flight);
  PartUploader(const PartUploader&) = delete;
  ~PartUploader();

  [[nodiscard]] std::int64_t buffer_bytes() const { return buffer_bytes_; }
  [[nodiscard]] std::int64_t buffers() const { return buffers_; }

  // These wait as long as they must, and throw the error of an upload that has failed.
  [[nodiscard]] MutableBytes take_buffer();
  void send(const Part& part);
  // Returns once every part is stored, and every object that has its last part is finished.
  void drain();

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Upload {
    std::unique_ptr<OutputFile> file;
    int parts_under_way = 0;
    bool has_last_part = false;
  };

  void serve();
  void upload_next(Lock& lock);
  void adapt(double bytes_per_second);
  void wait_until(Lock& lock, const std::function<bool()>& is_met);

  Staging& staging_;
  const std::int64_t buffer_bytes_;
  const std::int64_t buffers_;
  const int first_limit_;
  std::atomic<bool> is_stopped_ = false;

  std::mutex mutex_;  // guards all below
  std::condition_variable has_work_;
  std::condition_variable has_progress_;
  std::vector<std::byte*> free_;
  std::deque<Part> queue_;
  std::map<StreamedObject*, Upload> uploads_;
  int in_flight_ = 0;
  int limit_;
  double best_rate_ = 0;  // of one part, in bytes a second
  std::exception_ptr failure_;
  std::vector<std::jthread> threads_;
};

}  // namespace tensorferry
