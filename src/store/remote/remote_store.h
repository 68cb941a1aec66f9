// The base of the stores across a network. They have no rename, no locks, and no limit to their space.
#pragma once
#include "core/error.h"
#include "core/text.h"
#include "store/remote/url.h"
#include "store/store.h"

namespace tensorferry::remote {

class RemoteStore : public Store {
 public:
  explicit RemoteStore(std::string root) : root_(std::move(root)) {}

  [[nodiscard]] std::string root() const final { return root_; }
  [[nodiscard]] std::string resolve(const std::string& path) final { return path; }
  [[nodiscard]] std::optional<std::int64_t> free_bytes(const std::string& /*folder*/) final { return {}; }

  [[nodiscard]] std::unique_ptr<InputFile> open(const std::string& path) final {
    const std::optional<Entry> entry = stat(path);
    if (entry && entry->is_folder) throw invalid("{} is not a regular file", printable(path));
    return entry ? open_unchanged(path, *entry) : nullptr;
  }
  [[nodiscard]] std::unique_ptr<InputFile> open_unchanged(const std::string& path,
                                                          const Entry& seen) override = 0;

  void sync(const std::string& /*folder*/) final {}

 protected:
  // Returns `path` without the root.
  [[nodiscard]] std::string key_of(const std::string& path) const {
    return path.substr(std::min(root_.size() + 1, path.size()));
  }

  [[nodiscard]] static Error unable(std::string_view action, const std::string& path) {
    return invalid("cannot {} {}: its store does not allow that", action, printable(path));
  }

 private:
  std::string root_;
};

// A model on the Hugging Face Hub, for reading. Its revision is pinned to one commit on the first use.
// Returns the store. It reads files that the Hub's own tools have cached from that cache, and adds nothing to
// it.
[[nodiscard]] std::shared_ptr<Store> hub_store(const StoreUrl& url);

}  // namespace tensorferry::remote
