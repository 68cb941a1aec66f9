// The key-value stores that hold zarr arrays.
#pragma once
#include "store/extent.h"

namespace tensorferry {

// A read-only key-value store. It is safe to use from several threads at once.
class KeyValues {
 public:
  virtual ~KeyValues() = default;
  [[nodiscard]] virtual std::optional<Extent> find(const std::string& key) const = 0;
  [[nodiscard]] virtual bool is_remote() const { return false; }
  // Returns the number of values, if it is known that the file of each is there and long enough.
  [[nodiscard]] virtual std::optional<std::int64_t> intact_count() const { return std::nullopt; }
};

// Each key is a file below the folder. The files are listed once, so one that is removed or replaced later
// is an error to read, and is not taken for a value that was never stored.
class FolderValues final : public KeyValues {
 public:
  // If `below` is not empty, lists only the keys in that subfolder.
  explicit FolderValues(Location folder, const std::string& below = {});
  [[nodiscard]] std::optional<Extent> find(const std::string& key) const override;
  [[nodiscard]] bool is_remote() const override { return folder_.store->traits().is_remote; }

 private:
  struct File {
    std::string key;
    std::int64_t size;
    std::uint64_t version;
  };

  Location folder_;
  std::vector<File> files_;  // sorted by key
};

// Takes each key's value from the first of `parts` that has it.
class JoinedValues final : public KeyValues {
 public:
  explicit JoinedValues(std::vector<std::shared_ptr<const KeyValues>> parts) : parts_(std::move(parts)) {}
  [[nodiscard]] std::optional<Extent> find(const std::string& key) const override {
    for (const auto& part : parts_) {
      if (std::optional<Extent> value = part->find(key)) return value;
    }
    return std::nullopt;
  }
  [[nodiscard]] bool is_remote() const override { return parts_.front()->is_remote(); }

 private:
  std::vector<std::shared_ptr<const KeyValues>> parts_;
};

}  // namespace tensorferry
