// What the sinks of all formats share.
#pragma once
#include <atomic>
#include <deque>
#include <mutex>

#include "core/sink.h"
#include "format/sidecar.h"
#include "store/staging.h"

namespace tensorferry {

// A writer is made, and can be planned for, before anything is touched. Its constructor refuses a tree that
// the format cannot hold.
class Writer : public Sink {
 public:
  [[nodiscard]] const std::vector<Tensor>& tensors() const final { return tensors_; }
  // The name of each of tensors().
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  [[nodiscard]] int writers() const final { return traits_.concurrency; }

  // Call before the first unit is written.
  void begin(Staging& staging);
  void write(std::int64_t number, Bytes encoded) final;
  // After the last unit: writes the metadata from what the units recorded. The caller then commits.
  virtual void finish(Sidecar sidecar) = 0;

 protected:
  // Units smaller than this are packed together, up to about kPackBytes.
  static constexpr std::int64_t kSmallBytes = 64 * kKiB;
  static constexpr std::int64_t kPackBytes = kMiB;

  explicit Writer(const Store::Traits& traits) : traits_(traits) {}

  // Called once for each unit.
  virtual void store(std::int64_t number, Bytes encoded) = 0;

  void add_tensor(const Leaf& leaf);
  [[nodiscard]] Staging& staging() const { return *staging_; }
  [[nodiscard]] const Store::Traits& traits() const { return traits_; }

 private:
  Store::Traits traits_;
  std::vector<Tensor> tensors_;
  std::vector<std::string> names_;
  Staging* staging_ = nullptr;
  std::vector<std::atomic<bool>> written_;
};

// A file that is open only from its first part to its last, so that few are open at once and the syncs are
// spread over the run.
class PartedFile {
 public:
  explicit PartedFile(std::string name) : name_(std::move(name)) {}
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::int64_t size() const { return size_; }

  // Announces one more part, and returns its offset. Use 0 bytes for each if their sizes are not known.
  std::int64_t expect(std::int64_t bytes);
  void write(Staging& staging, std::int64_t offset, Bytes bytes);
  // For parts of unknown size. Returns the offset that it got.
  std::int64_t append(Staging& staging, Bytes bytes);

 private:
  std::string name_;
  std::int64_t size_ = 0;
  std::atomic<std::int64_t> parts_left_ = 0;
  std::atomic<std::int64_t> end_ = 0;
  std::mutex mutex_;
  std::unique_ptr<OutputFile> file_;
};

}  // namespace tensorferry
