// An object that is written in one request if it comes whole, and otherwise as an upload of several parts.
#include <mutex>

#include "core/error.h"
#include "core/text.h"
#include "store/remote/bucket.h"

namespace tensorferry::remote {
namespace {

class BucketOutput final : public OutputFile {
 public:
  BucketOutput(std::shared_ptr<Bucket> bucket, std::string key, std::int64_t size, bool joins)
      : bucket_(std::move(bucket)), key_(std::move(key)), size_(size), is_shared_(joins) {
    require_room(size);
    if (!joins) return;
    for (Bucket::Upload& upload : bucket_->uploads(key_, true)) {
      if (upload.key == key_) upload_ = std::move(upload);
    }
    if (upload_) return;
    const std::optional<Entry> entry = bucket_->stat(key_);
    is_finished_ = entry && !entry->is_folder && entry->size == size;
  }

  ~BucketOutput() override {
    try {
      if (upload_ && !is_finished_ && !is_shared_) bucket_->abort(*upload_);
    } catch (const std::exception&) {
      // The next attempt at this file drops the upload.
    }
  }

  void write(std::int64_t offset, Bytes bytes) override {
    if (bytes.empty()) return;
    Lock lock(mutex_);
    if (is_finished_) {
      // With no size given, a short first part was taken for the whole file.
      if (size_ == 0 && offset > 0) throw lacks(offset);
      return;
    }
    const bool is_whole =
        offset == 0 && (size_ > 0 ? std::ssize(bytes) == size_ : std::ssize(bytes) < kPartBytes);
    if (is_whole && !upload_) {
      bucket_->put(key_, bytes);
      is_finished_ = true;
      return;
    }
    require_room(offset + std::ssize(bytes));
    const Bucket::Upload& upload = started();
    const std::int64_t number = offset / kPartBytes + 1;
    lock.unlock();
    Bucket::Part part = bucket_->put_part(upload, number, bytes);
    lock.lock();
    parts_.insert_or_assign(number, std::move(part));
  }

  void flush() override {
    const Lock lock(mutex_);
    if (!is_finished_) started();
    is_shared_ = true;
  }

  void finish() override {
    const Lock lock(mutex_);
    if (is_finished_) return;
    // Listing takes a permission of its own, which a process that wrote every part does without.
    if (is_shared_ && upload_ && !has_every_part()) parts_ = bucket_->parts(*upload_);
    require_every_part();
    if (upload_ && !parts_.empty()) {
      bucket_->complete(*upload_, parts_);
    } else {
      bucket_->put(key_, {});
      if (upload_) bucket_->abort(*upload_);
    }
    is_finished_ = true;
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  [[nodiscard]] std::string shown() const { return printable(bucket_->path_of(key_)); }

  void require_room(std::int64_t size) const {
    if (size <= bucket_->most_parts() * kPartBytes) return;
    throw advise(invalid("{} would be {} long, and the limit for one file in this bucket is {}", shown(),
                         format_bytes(size), format_bytes(bucket_->most_parts() * kPartBytes)),
                 {}, "write a folder of shards, or an Orbax checkpoint");
  }

  const Bucket::Upload& started() {
    if (upload_) return *upload_;
    const Bucket::Upload& upload = upload_.emplace(bucket_->start_upload(key_));
    // Those are of an attempt that was killed, or of a request whose answer was lost.
    bucket_->drop_uploads(key_, upload.id);
    return upload;
  }

  [[nodiscard]] bool has_every_part() const {
    std::int64_t bytes = 0;
    for (const auto& [number, part] : parts_) bytes += part.size;
    return size_ > 0 && bytes == size_;
  }

  void require_every_part() const {
    std::int64_t end = 0;
    for (const auto& [number, part] : parts_) {
      if (number != end / kPartBytes + 1) throw lacks(end);
      end += part.size;
    }
    if (size_ > 0 && end != size_) throw lacks(end);
  }

  [[nodiscard]] Error lacks(std::int64_t offset) const {
    return {Error::Kind::kIo,
            fmt::format("cannot finish {}: its parts do not fit at byte {}", shown(), offset)};
  }

  std::shared_ptr<Bucket> bucket_;
  std::string key_;
  std::int64_t size_;
  std::mutex mutex_;  // guards all below
  bool is_shared_;    // other processes may have written parts, or will
  bool is_finished_ = false;
  std::optional<Bucket::Upload> upload_;
  Bucket::Parts parts_;
};

}  // namespace

std::unique_ptr<OutputFile> bucket_output(std::shared_ptr<Bucket> bucket, std::string key, std::int64_t size,
                                          bool joins) {
  return std::make_unique<BucketOutput>(std::move(bucket), std::move(key), size, joins);
}

}  // namespace tensorferry::remote
