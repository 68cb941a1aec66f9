// Writes an object in one request if it comes in one piece, and otherwise as a multipart upload.
#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "core/error.h"
#include "core/text.h"
#include "store/remote/bucket.h"
#include "store/remote/waits.h"
#include "store/staging.h"

namespace tensorferry::remote {
namespace {

class BucketOutput final : public OutputFile {
 public:
  BucketOutput(std::shared_ptr<Bucket> bucket, std::string key, std::int64_t size, bool joins,
               Approval approve)
      : bucket_(std::move(bucket)),
        key_(std::move(key)),
        size_(size),
        approve_(std::move(approve)),
        is_shared_(joins) {
    require_within_limit(size);
    if (!joins) return;
    // A later upload belongs to a writer who came too late, and is about to be refused.
    const std::vector<Bucket::Upload> uploads = uploads_of_key(true);
    if (!uploads.empty()) {
      upload_ = *std::ranges::min_element(uploads, {}, &Bucket::Upload::started);
    } else if (const std::optional<Bucket::Object> object = bucket_->find(key_)) {
      is_finished_ = object->size == size;
    }
    if (approve_) approve_(std::nullopt);
  }

  ~BucketOutput() override {
    try {
      if (upload_ && !is_finished_ && (!is_shared_ || (is_refused_ && is_own_))) bucket_->abort(*upload_);
    } catch (const std::exception&) {
      // The next attempt at this file drops the upload.
    }
  }

  void write(std::int64_t offset, Bytes bytes) override {
    if (bytes.empty()) return;
    Lock lock(mutex_);
    if (is_finished_) {
      // With no size given, a short first part was taken for the entire file.
      if (size_ == 0 && offset > 0) throw lacks(offset);
      return;
    }
    const bool is_whole =
        offset == 0 && (size_ > 0 ? std::ssize(bytes) == size_ : std::ssize(bytes) < kPartBytes);
    if (is_whole && !upload_) {
      bucket_->put(key_, bytes, approval());
      is_finished_ = true;
      return;
    }
    require_within_limit(offset + std::ssize(bytes));
    const std::int64_t number =
        is_private() ? number_in_turn(offset, std::ssize(bytes), lock) : offset / kPartBytes + 1;
    const Bucket::Upload& upload = started();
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
      complete(*upload_);
    } else {
      bucket_->put(key_, {}, approval());
      if (upload_) bucket_->abort(*upload_);
    }
    is_finished_ = true;
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  [[nodiscard]] std::string shown() const { return printable(bucket_->path_of(key_)); }

  void require_within_limit(std::int64_t size) const {
    if (size <= bucket_->most_parts() * kPartBytes) return;
    throw advise(invalid("{} would be {} long, and the limit for one file in this bucket is {}", shown(),
                         format_bytes(size), format_bytes(bucket_->most_parts() * kPartBytes)),
                 {}, "write a folder of shards, or an Orbax checkpoint");
  }

  // Returns approve_, wrapped so that a refusal is remembered.
  Approval approval() {
    if (!approve_) return {};
    return [this](const std::optional<Entry>& found) {
      try {
        approve_(found);
      } catch (const Error& error) {
        is_refused_ = error.kind() != Error::Kind::kCancelled;
        throw;
      }
    };
  }

  [[nodiscard]] std::vector<Bucket::Upload> uploads_of_key(bool needed) const {
    std::vector<Bucket::Upload> uploads = bucket_->uploads(key_, needed);
    std::erase_if(uploads, [&](const Bucket::Upload& upload) { return upload.key != key_; });
    return uploads;
  }

  // Only one process can append to a file of unknown size, and no other save writes one with this one's id.
  [[nodiscard]] bool is_private() const { return size_ == 0 && !is_shared_ && is_named_by_id(key_); }

  // Numbers a part once the one before it has its number. Parts are appended, so that one is about to come.
  std::int64_t number_in_turn(std::int64_t offset, std::int64_t size, Lock& lock) {
    for (const Wait wait; offset > numbered_bytes_; wait.check()) numbered_.wait_for(lock, kWaitSlice);
    numbered_bytes_ = std::max(numbered_bytes_, offset + size);
    numbered_.notify_all();
    return numbers_.try_emplace(offset, std::ssize(numbers_) + 1).first->second;
  }

  const Bucket::Upload& started() {
    if (!upload_) {
      upload_ = is_private() ? bucket_->start_private_upload(key_) : bucket_->start_upload(key_);
      is_own_ = true;
      has_rivals_ = !is_private();
    }
    const Bucket::Upload& upload = *upload_;
    if (!has_rivals_) return upload;
    // Other uploads are from an attempt that was killed or has lost, or from a request whose answer was lost.
    // They are listed before the approval, so that none of a writer who takes over after it is among them.
    std::vector<Bucket::Upload> others = uploads_of_key(false);
    std::erase_if(others, [&](const Bucket::Upload& other) { return other.id == upload.id; });
    if (approve_ && !others.empty()) approval()(std::nullopt);
    for (const Bucket::Upload& other : others) bucket_->abort(other);
    has_rivals_ = false;
    return upload;
  }

  // A part that was sent twice may have another tag by now, as it has in a bucket that encrypts with KMS.
  void complete(const Bucket::Upload& upload) try {
    bucket_->complete(upload, parts_, approval());
  } catch (const Refused& refused) {
    if (std::string_view(refused.what()).find("InvalidPart") == std::string_view::npos) throw;
    for (const auto& [number, listed] : bucket_->parts(upload)) {
      if (const auto own = parts_.find(number); own != parts_.end() && own->second.size == listed.size)
        own->second.tag = listed.tag;
    }
    bucket_->complete(upload, parts_, approval());
  }

  [[nodiscard]] bool has_every_part() const {
    std::int64_t bytes = 0;
    for (const auto& [number, part] : parts_) bytes += part.size;
    return size_ > 0 && bytes == size_;
  }

  void require_every_part() const {
    std::int64_t end = 0;
    for (const auto& [number, part] : parts_) {
      const bool fits = numbers_.empty() ? number == end / kPartBytes + 1
                                         : numbers_.contains(end) && numbers_.at(end) == number;
      if (!fits) throw lacks(end);
      end += part.size;
    }
    if (size_ > 0 && end != size_) throw lacks(end);
  }

  [[nodiscard]] Error lacks(std::int64_t offset) const {
    return advise(damaged("cannot finish {}: its parts do not fit at byte {}", shown(), offset),
                  "its unfinished upload was aborted, perhaps by a rule of the bucket.",
                  "start again, without --resume");
  }

  std::shared_ptr<Bucket> bucket_;
  std::string key_;
  std::int64_t size_;
  Approval approve_;
  std::mutex mutex_;         // guards all members below
  bool is_shared_;           // other processes may have written parts, or will
  bool is_own_ = false;      // this object has started the upload
  bool has_rivals_ = false;  // other uploads of the key have yet to be dropped
  bool is_refused_ = false;
  bool is_finished_ = false;
  std::optional<Bucket::Upload> upload_;
  Bucket::Parts parts_;
  std::map<std::int64_t, std::int64_t> numbers_;  // of a private upload's parts, by their offsets
  std::int64_t numbered_bytes_ = 0;
  std::condition_variable numbered_;
};

}  // namespace

std::unique_ptr<OutputFile> bucket_output(std::shared_ptr<Bucket> bucket, std::string key, std::int64_t size,
                                          bool joins, Approval approve) {
  return std::make_unique<BucketOutput>(std::move(bucket), std::move(key), size, joins, std::move(approve));
}

}  // namespace tensorferry::remote
