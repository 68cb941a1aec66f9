#include "format/parted_file.h"

namespace tensorferry {

std::int64_t PartedFile::expect(std::int64_t bytes) {
  ++parts_left_;
  size_ += bytes;
  return size_ - bytes;
}

OutputFile& PartedFile::opened(Staging& staging) {
  const std::scoped_lock lock(opening_);
  if (!file_) file_ = is_unfinished_ ? staging.join(name_, size_) : staging.create(name_, size_);
  is_unfinished_ = true;
  return *file_;
}

std::int64_t PartedFile::write(Staging& staging, std::int64_t offset, Bytes bytes) {
  if (appends()) offset = end_.fetch_add(std::ssize(bytes));
  opened(staging).write(offset, bytes);
  if (!is_guest_ && --parts_left_ == 0) finish(staging);
  return offset;
}

// Linux reports a failed write-back once, and the next sync of the lost pages succeeds.
void PartedFile::sync(void (OutputFile::*how)()) try {
  if (failure_) std::rethrow_exception(failure_);
  std::unique_lock lock(opening_);
  OutputFile* file = file_.get();
  lock.unlock();
  if (file != nullptr) (file->*how)();
} catch (...) {
  failure_ = std::current_exception();
  throw;
}

void PartedFile::flush() {
  const std::scoped_lock lock(syncing_);
  sync(&OutputFile::flush);
}

void PartedFile::finish(Staging& staging) {
  if (!is_unfinished_) return;
  opened(staging);
  const std::scoped_lock lock(syncing_);
  sync(&OutputFile::finish);
  file_.reset();
  is_unfinished_ = false;
  is_finished_ = true;
}

void PartedFile::close() {
  if (const std::unique_ptr<OutputFile> file = std::move(file_)) file->close();
}

void PartedFile::open_to_guests(Staging& staging) {
  if (appends() || is_unfinished_) return;
  opened(staging).flush();
  close();
}

void PartedFile::join_as_guest() { is_guest_ = is_unfinished_ = true; }

void PartedFile::restore(std::int64_t end) {
  --parts_left_;
  end_ = std::max<std::int64_t>(end_, end);
  is_unfinished_ = true;
}

}  // namespace tensorferry
