// The requests that make a bucket a store. Each is tried again while its failures may pass.
#pragma once
#include "store/remote/service.h"
#include "store/store.h"

namespace tensorferry::remote {

// S3's least size of a part. A part's number is its offset divided by this, plus one, so parts can be written
// in any order and by any process.
inline constexpr std::int64_t kPartBytes = 5 * kMiB;

class Bucket : public Service {
 public:
  struct Object {
    std::string key;  // of a folder if it ends in a slash
    std::int64_t size = 0;
    std::uint64_t version = 0;
  };

  struct Page {
    std::vector<Object> objects;
    std::string next;  // the token of the next page, if there is one
  };

  struct Upload {
    std::string key;
    std::string id;
  };

  struct Part {
    std::int64_t size;
    std::string tag;
  };
  using Parts = std::map<std::int64_t, Part>;  // by number

  Bucket(std::string root, Route route) : Service(std::move(route)), root_(std::move(root)) {}

  [[nodiscard]] const std::string& root() const { return root_; }
  [[nodiscard]] std::string path_of(const std::string& key) const { return root_ + "/" + key; }

  // Unless it is `deep`, what lies beyond the next slash is one folder.
  [[nodiscard]] virtual Page list_page(const std::string& prefix, bool deep, const std::string& token) = 0;
  // Calls `visit` with each page until it returns false.
  void list(const std::string& prefix, bool deep, const std::function<bool(const Page&)>& visit);
  [[nodiscard]] std::vector<Object> list_all(const std::string& prefix);
  [[nodiscard]] std::optional<Entry> stat(const std::string& key);

  [[nodiscard]] virtual std::string download_url(const std::string& key) = 0;
  [[nodiscard]] virtual std::string version_header() const = 0;
  virtual void put(const std::string& key, Bytes content) = 0;
  virtual void copy(const std::string& from, const std::string& to) = 0;
  virtual void remove(const std::string& key) = 0;
  void remove_all(std::span<const Object> objects);

  [[nodiscard]] virtual std::int64_t most_parts() const = 0;
  [[nodiscard]] virtual Upload start_upload(const std::string& key) = 0;
  // The unfinished ones of `key`, and those below it that list() does not show, as far as the service tells.
  // Its refusal to tell is an Error only if they are `needed`.
  [[nodiscard]] virtual std::vector<Upload> uploads(const std::string& key, bool needed) = 0;
  [[nodiscard]] virtual Part put_part(const Upload& upload, std::int64_t number, Bytes content) = 0;
  [[nodiscard]] virtual Parts parts(const Upload& upload) = 0;
  virtual void complete(const Upload& upload, const Parts& parts) = 0;
  virtual void abort(const Upload& upload) = 0;
  // Aborts uploads(key) but for the one with the id `spared`.
  void drop_uploads(const std::string& key, const std::string& spared = {});

 protected:
  // Whatever a server says, nothing outside `prefix` is read or removed. A proxy may resolve a ".." in a key.
  [[nodiscard]] static bool is_below(const std::string& key, const std::string& prefix);

 private:
  std::string root_;
};

[[nodiscard]] std::shared_ptr<Bucket> gcs_bucket(const std::string& name);
[[nodiscard]] std::shared_ptr<Bucket> s3_bucket(const std::string& name);

[[nodiscard]] std::shared_ptr<Store> bucket_store(std::shared_ptr<Bucket> bucket);

// With `joins`, it goes on with the upload that another process has flushed.
[[nodiscard]] std::unique_ptr<OutputFile> bucket_output(std::shared_ptr<Bucket> bucket, std::string key,
                                                        std::int64_t size, bool joins);

}  // namespace tensorferry::remote
