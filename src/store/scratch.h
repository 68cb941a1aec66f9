// Temporary bytes. Their file has no name, so it is gone when the process is, however that ends.
#pragma once
#include "store/descriptor.h"

namespace tensorferry {

// `folder`, or the system's temporary folder if that is empty.
[[nodiscard]] std::string scratch_folder(const std::string& folder);

// Filled by one thread, then read by any. Up to `in_memory` bytes are held in memory.
class Scratch final : public InputFile {
 public:
  Scratch(std::string folder, std::int64_t in_memory) : folder_(std::move(folder)), in_memory_(in_memory) {}

  void append(Bytes bytes);
  [[nodiscard]] const Entry& entry() const override { return entry_; }
  void read(std::int64_t offset, MutableBytes out) const override;

 private:
  std::string folder_;
  std::int64_t in_memory_;
  Entry entry_;
  std::optional<Descriptor> file_;
  std::int64_t flushed_ = 0;
  std::vector<std::byte> tail_;  // what follows the flushed bytes
};

}  // namespace tensorferry
