// Temporary bytes. Their file has no name, so it is gone when the process is, however that ends.
#pragma once
#include "store/descriptor.h"

namespace tensorferry {

// Returns `folder`, or the system's temporary folder if that is empty.
[[nodiscard]] std::string scratch_folder(const std::string& folder);

// Any thread may write a range of its own, and read one that has been written.
class UnnamedFile final : public InputFile {
 public:
  explicit UnnamedFile(const std::string& folder);

  void write(std::int64_t offset, Bytes bytes) const { file_.write(offset, bytes); }
  [[nodiscard]] const Entry& entry() const override { return entry_; }
  void read(std::int64_t offset, MutableBytes out) const override { file_.read(offset, out); }

 private:
  Descriptor file_;
  Entry entry_;
};

// A buffer that one thread fills and any thread then reads. Up to `in_memory` bytes are held in memory, and
// the rest in an UnnamedFile.
class Scratch final : public InputFile {
 public:
  explicit Scratch(std::int64_t in_memory) : in_memory_(in_memory) {}

  void append(Bytes bytes);
  [[nodiscard]] const Entry& entry() const override { return entry_; }
  void read(std::int64_t offset, MutableBytes out) const override;

 private:
  std::int64_t in_memory_;
  Entry entry_;
  std::optional<UnnamedFile> file_;
  std::int64_t flushed_ = 0;
  std::vector<std::byte> tail_;  // what follows the flushed bytes
};

}  // namespace tensorferry
