// The requests that make a bucket a Store. Each is retried while its failures are transient.
//
// An HttpCall (http.h) is one request. A Service (service.h) adds retries, and Credentials (credentials.h). A
// Bucket is a Service with objects and multipart uploads, which gcs.cc and s3.cc implement, and answers.h
// parses their responses. bucket_store() wraps a Bucket as a Store, which reads through download.h and writes
// through bucket_output(). The Hub (hub.cc) is a read-only Store over a Service of its own.
#pragma once
#include <mutex>

#include "store/remote/service.h"
#include "store/store.h"

namespace tensorferry::remote {

// This is S3's minimum part size. A part's number is its offset divided by this, plus one, so parts can be
// written in any order and by any process.
inline constexpr std::int64_t kPartBytes = 5 * kMiB;
// See Store::Traits::large_file_bytes.
inline constexpr std::int64_t kLargeObjectBytes = 256 * kMiB;

class Bucket : public Service, public std::enable_shared_from_this<Bucket> {
 public:
  struct Object {
    std::string key;  // names a folder if it ends in a slash
    std::int64_t size = 0;
    std::string tag;  // see Entry::tag

    [[nodiscard]] Entry entry() const;
  };

  struct Page {
    std::vector<Object> objects;
    std::string next;  // the token of the next page, if there is one
  };

  struct Upload {
    std::string key;
    std::string id;
    std::string started;      // sorts by time; only uploads() sets it
    bool is_private = false;  // see start_private_upload()
    bool takes_crcs = false;  // S3 verifies its parts by their CRC-32C
  };

  struct Part {
    std::int64_t size;
    std::string tag;
    std::string crc32c;  // only if the upload takes_crcs
  };
  using Parts = std::map<std::int64_t, Part>;  // keyed by part number

  // Where a server ignores the precondition of a delete, an object is looked at just before, unless it has
  // been.
  enum class Seen : std::uint8_t { kEarlier, kJustNow };

  Bucket(std::string root, Route route) : Service(std::move(route)), root_(std::move(root)) {}

  [[nodiscard]] const std::string& root() const { return root_; }
  [[nodiscard]] std::string path_of(const std::string& key) const { return root_ + "/" + key; }

  // Returns one page of the objects with `prefix`. Unless `deep` is set, what lies beyond the next slash is
  // listed as one folder.
  [[nodiscard]] virtual Page list_page(const std::string& prefix, bool deep, const std::string& token) = 0;
  // Calls `visit` with each page until it returns false.
  void list(const std::string& prefix, bool deep, const std::function<bool(const Page&)>& visit);
  [[nodiscard]] std::vector<Object> list_all(const std::string& prefix);
  [[nodiscard]] std::optional<Entry> stat(const std::string& key);
  // Works like stat(), but ignores folders.
  [[nodiscard]] std::optional<Object> find(const std::string& key);
  [[nodiscard]] std::unique_ptr<InputFile> download(const std::string& key, const Entry& seen);

  // Here and below, a write with an empty Approval replaces whatever is there.
  void put(const std::string& key, Bytes content, const Approval& approve = {});
  // Throws Refused with the status 404 or 412 if `from` is no longer as it was seen.
  virtual void copy(const Object& from, const std::string& to, const Approval& approve) = 0;
  [[nodiscard]] bool compare_and_swap(const std::string& key, const std::optional<std::string>& expected,
                                      const std::optional<std::string>& wanted);
  // Removes an object, unless it has been replaced since it was seen. With an empty tag, it removes any
  // version.
  void remove(const Object& object, Seen seen = Seen::kEarlier);
  // Works like remove() for each, in as few requests as the server allows.
  void remove_all(std::span<const Object> objects, Seen seen = Seen::kEarlier);
  // See Store::remove_empty().
  void remove_empty(const std::string& prefix);

  [[nodiscard]] virtual std::int64_t most_parts() const = 0;
  [[nodiscard]] virtual bool needs_equal_parts() const { return false; }
  [[nodiscard]] virtual Upload start_upload(const std::string& key) = 0;
  // Starts an upload that no other process continues, to a key that no other save uses. Its parts are
  // numbered without gaps.
  [[nodiscard]] virtual Upload start_private_upload(const std::string& key) { return start_upload(key); }
  // Returns the unfinished uploads of `key`, and those below it that list() does not show, as far as the
  // service tells. A refusal to list them is an Error only if they are `needed`.
  [[nodiscard]] virtual std::vector<Upload> uploads(const std::string& key, bool needed) = 0;
  [[nodiscard]] virtual Part put_part(const Upload& upload, std::int64_t number, Bytes content) = 0;
  [[nodiscard]] virtual Parts parts(const Upload& upload) = 0;
  virtual void complete(const Upload& upload, const Parts& parts, const Approval& approve) = 0;
  virtual void abort(const Upload& upload) = 0;

 protected:
  // The tag that an object must have for a request to take effect. An empty one demands that there is no such
  // object, and nullopt demands nothing.
  using Precondition = std::optional<std::string>;

  enum class Outcome {
    kDone,
    kUnmet,         // the precondition does not hold
    kUnmetOnRetry,  // the same, but perhaps because a try whose response was lost has worked
  };

  // Returns whether `key` stays below `prefix`. Whatever a server says, nothing outside `prefix` is read or
  // removed, and a proxy may resolve a ".." in a key.
  [[nodiscard]] static bool is_below(const std::string& key, const std::string& prefix);

  [[nodiscard]] virtual std::string object_url(const std::string& key) = 0;
  [[nodiscard]] virtual std::string download_url(const std::string& key) = 0;
  [[nodiscard]] virtual std::string version_header() const = 0;
  // Makes one attempt, so it belongs inside persist().
  [[nodiscard]] virtual std::optional<Object> head(const std::string& key) = 0;
  virtual void add_precondition(HttpRequest& request, const std::string& tag) const = 0;
  // Returns false for a server that may answer a conditional DELETE with success, and delete regardless.
  [[nodiscard]] virtual bool has_conditional_delete() const { return true; }
  // Returns whether a tag is never given to a later object of the same name, whatever its content.
  [[nodiscard]] virtual bool has_unique_tags() const { return false; }
  [[nodiscard]] virtual std::size_t most_in_batch() const = 0;
  // Makes one attempt to remove these versions in one request. Returns the objects that may still be there.
  [[nodiscard]] virtual std::vector<Object> remove_batch(std::span<const Object> objects) = 0;
  [[nodiscard]] bool throttles_with_503() const final { return true; }
  [[nodiscard]] virtual Outcome put_if(const std::string& key, Bytes content, Precondition precondition) = 0;
  // Removes the folders at and below `prefix` that exist apart from any object, and are empty.
  virtual void remove_real_folders(const std::string& /*prefix*/) {}

  // Sends a request that changes the object `key`, if `precondition` holds. `check` sees each answer that is
  // a success, and may throw a Setback. The precondition is read again for each attempt.
  [[nodiscard]] Outcome change(std::string_view action, const std::string& key, const HttpRequest& request,
                               const Precondition& precondition,
                               const std::function<void(const HttpResponse&)>& check = {},
                               Seen seen = Seen::kEarlier);
  // Calls `write` until it is done, each time for the version of `key` that `approve` has allowed. After a
  // lost answer, `is_ours` tells whether the object that is there is the one that `write` makes.
  void write_approved(const std::string& key, const Approval& approve,
                      const std::function<Outcome(const Precondition&)>& write,
                      const std::function<bool(const Object&)>& is_ours);
  [[nodiscard]] Error upload_dropped(const Upload& upload) const;

 private:
  struct Content {
    std::optional<std::string> bytes;  // nullopt if the object is absent
    std::string tag;
  };

  // Holds what one listing shows under the name `key`.
  struct Listed {
    std::optional<Object> file;
    bool is_folder = false;
  };

  [[nodiscard]] Listed listed(const std::string& key);
  [[nodiscard]] Content read_small(const std::string& key, bool is_expected);
  [[nodiscard]] std::optional<Content> take_just_read(const std::string& key);
  [[nodiscard]] bool has_content(const Object& object, Bytes content);
  [[nodiscard]] bool may_hold(const std::string& key, const std::string& tag);
  [[nodiscard]] Outcome remove_if(const std::string& key, const Precondition& precondition, Seen seen);
  [[nodiscard]] std::optional<std::vector<Object>> still_as_seen(std::span<const Object> objects);
  [[nodiscard]] std::vector<Object> remove_together(std::span<const Object> objects, Seen seen);
  [[nodiscard]] Error keeps_changing(const std::string& key) const;

  std::string root_;
  // These record that the server has answered a conditional request with "not implemented".
  std::atomic<bool> refuses_conditional_write_ = false;
  std::atomic<bool> refuses_conditional_delete_ = false;
  std::atomic<bool> refuses_batches_ = false;

  // What the last swap that changed nothing has read. A swap that follows at once need not read it again.
  struct JustRead {
    std::string key;
    Content content;
    std::chrono::steady_clock::time_point time;
  };
  std::mutex just_read_mutex_;
  std::optional<JustRead> just_read_;
};

[[nodiscard]] std::shared_ptr<Bucket> gcs_bucket(const std::string& name);
[[nodiscard]] std::shared_ptr<Bucket> s3_bucket(const std::string& name);

[[nodiscard]] std::shared_ptr<Store> bucket_store(std::shared_ptr<Bucket> bucket);

// Returns an OutputFile for `key`. With `joins`, it continues the upload that another process has flushed.
// `approve` may be empty.
[[nodiscard]] std::unique_ptr<OutputFile> bucket_output(std::shared_ptr<Bucket> bucket, std::string key,
                                                        std::int64_t size, bool joins, Approval approve);

}  // namespace tensorferry::remote
