// A file that several units write, in one process or in several.
#pragma once
#include <atomic>
#include <mutex>

#include "store/staging.h"

namespace tensorferry {

// The file is open only from its first part to its last, so that few files are open at once and the syncs are
// spread over the run.
class PartedFile {
 public:
  explicit PartedFile(std::string name) : name_(std::move(name)) {}
  [[nodiscard]] const std::string& name() const { return name_; }
  void set_name(std::string name) { name_ = std::move(name); }
  [[nodiscard]] bool is_finished() const { return is_finished_; }
  [[nodiscard]] std::int64_t size() const { return size_; }
  // Returns whether the parts' sizes are unknown beforehand, so that each is appended when it comes. Only one
  // process can append to a file.
  [[nodiscard]] bool appends() const { return size_ == 0; }

  // Announces one more part, and returns its offset. Use 0 bytes for each if their sizes are not known.
  std::int64_t expect(std::int64_t bytes);
  // Writes a part, and returns the offset that it got. The last part finishes the file.
  std::int64_t write(Staging& staging, std::int64_t offset, Bytes bytes);
  // Makes the parts whose write() has returned durable.
  void flush();

  // The methods below may be called only while no write() is running.

  // Creates the file, so that guests (other processes that write parts) can open it.
  void open_to_guests(Staging& staging);
  // Makes this process a guest: it opens the existing file, and never finishes it.
  void join_as_guest();
  void close();
  // Counts a part that another process has flushed.
  void restore(std::int64_t end);
  // Finishes the file. Call it when the last part came from another process.
  void finish(Staging& staging);

 private:
  OutputFile& opened(Staging& staging);
  void sync(void (OutputFile::*how)());

  std::string name_;
  std::int64_t size_ = 0;
  std::atomic<std::int64_t> parts_left_ = 0;
  std::atomic<std::int64_t> end_ = 0;
  std::atomic<bool> is_finished_ = false;
  bool is_guest_ = false;
  std::mutex opening_;
  std::unique_ptr<OutputFile> file_;
  bool is_unfinished_ = false;  // the file exists in the store, and has yet to be finished
  std::mutex syncing_;
  std::exception_ptr failure_;
};

}  // namespace tensorferry
