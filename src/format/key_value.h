// Values by key: what zarr arrays are stored in.
#pragma once
#include "store/extent.h"

namespace tensorferry {

// Safe to use from several threads at once.
class KeyValues {
 public:
  virtual ~KeyValues() = default;
  [[nodiscard]] virtual std::optional<Extent> find(const std::string& key) const = 0;
  [[nodiscard]] virtual bool is_remote() const { return false; }
};

// Each key is a file below the folder.
class FolderValues final : public KeyValues {
 public:
  explicit FolderValues(Location folder) : folder_(std::move(folder)) {}
  [[nodiscard]] std::optional<Extent> find(const std::string& key) const override {
    return whole_file(folder_ / key);
  }
  [[nodiscard]] bool is_remote() const override { return folder_.store->traits().is_remote; }

 private:
  Location folder_;
};

// Each key's value comes from the first of several that has it.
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
