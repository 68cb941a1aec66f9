#include "format/writer.h"

namespace tensorferry {

void Writer::begin(Staging& staging) {
  staging_ = &staging;
  written_ = std::vector<std::atomic<bool>>(unit_count());
}

void Writer::write(std::int64_t number, Bytes encoded) {
  if (written_[number]) return;
  store(number, encoded);
  written_[number] = true;
}

void Writer::add_tensor(const Leaf& leaf) {
  tensors_.push_back(leaf.tensor);
  names_.push_back(join(leaf.path));
}

std::int64_t PartedFile::expect(std::int64_t bytes) {
  ++parts_left_;
  size_ += bytes;
  return size_ - bytes;
}

void PartedFile::write(Staging& staging, std::int64_t offset, Bytes bytes) {
  {
    const std::scoped_lock lock(mutex_);
    if (!file_) file_ = staging.create(name_, size_);
  }
  file_->write(offset, bytes);
  if (--parts_left_ > 0) return;
  file_->finish();
  file_.reset();
}

std::int64_t PartedFile::append(Staging& staging, Bytes bytes) {
  const std::int64_t offset = end_.fetch_add(std::ssize(bytes));
  write(staging, offset, bytes);
  return offset;
}

}  // namespace tensorferry
