// A store that forwards to another, and fails on command.
#pragma once
#include <mutex>

#include "store/store.h"
#include "tensorferry/error.h"

namespace tensorferry {

// Every call that changes the store is a step. A folder is removed in one step for each name in it.
class FaultStore final : public Store {
 public:
  enum class Fault : std::uint8_t {
    kError,  // that step fails, and from then on nothing that takes room succeeds, as on a full disk
    kKill,   // neither that step nor any later one takes effect
  };

  explicit FaultStore(std::shared_ptr<Store> inner) : inner_(std::move(inner)) {}

  // Lets `steps` more steps through, and fails the next.
  void fail_after(std::size_t steps, Fault fault) {
    const std::scoped_lock lock(mutex_);
    cut_ = steps_.size() + steps;
    fault_ = fault;
  }

  // Every step that was tried, such as "finish /out/_METADATA".
  [[nodiscard]] std::vector<std::string> steps() const {
    const std::scoped_lock lock(mutex_);
    return steps_;
  }

  [[nodiscard]] Traits traits() const override { return inner_->traits(); }
  std::optional<Entry> stat(const std::string& path) override { return inner_->stat(path); }
  std::vector<Entry> list(const std::string& folder) override { return inner_->list(folder); }
  std::unique_ptr<InputFile> open(const std::string& path) override { return inner_->open(path); }
  std::string resolve(const std::string& path) override { return inner_->resolve(path); }
  bool replaceable(const std::string& folder) override { return inner_->replaceable(folder); }
  std::optional<std::int64_t> free_bytes(const std::string& folder) override {
    return inner_->free_bytes(folder);
  }

  std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size) override {
    step("create", path);
    return std::make_unique<Output>(*this, path, inner_->create(path, size));
  }

  std::unique_ptr<OutputFile> join(const std::string& path, std::int64_t size) override {
    step("join", path);
    return std::make_unique<Output>(*this, path, inner_->join(path, size));
  }

  void drop_uploads(const std::string& path) override {
    step("remove", path);
    inner_->drop_uploads(path);
  }

  void remove(const std::string& path) override {
    if (!traits().renames) unmark({inner_, path});
    if (Location{inner_, path}.is_folder()) {
      for (const Entry& entry : list(path)) remove(path + "/" + entry.name);
    }
    step("remove", path);
    inner_->remove(path);
  }

  std::shared_ptr<void> claim(const std::string& folder) override {
    step("claim", folder);
    return inner_->claim(folder);
  }

  void rename(const std::string& from, const std::string& to) override {
    step("rename", to);
    inner_->rename(from, to);
  }

  void exchange(const std::string& a, const std::string& b) override {
    step("exchange", b);
    inner_->exchange(a, b);
  }

  void sync(const std::string& folder) override {
    step("sync", folder);
    inner_->sync(folder);
  }

 private:
  class Output final : public OutputFile {
   public:
    Output(FaultStore& store, std::string path, std::unique_ptr<OutputFile> inner)
        : store_(store), path_(std::move(path)), inner_(std::move(inner)) {}

    void write(std::int64_t offset, Bytes bytes) override {
      store_.step("write", path_);
      inner_->write(offset, bytes);
    }

    void finish() override {
      store_.step("finish", path_);
      inner_->finish();
    }

    void flush() override {
      store_.step("flush", path_);
      inner_->flush();
    }

   private:
    FaultStore& store_;
    std::string path_;
    std::unique_ptr<OutputFile> inner_;
  };

  void unmark(const Location& folder) {
    if ((folder / kCommitMarker).is_file()) remove((folder / kCommitMarker).path);
    for (const Entry& entry : folder.is_folder() ? folder.list() : std::vector<Entry>())
      unmark(folder / entry.name);
  }

  void step(const std::string& action, const std::string& path) {
    const std::scoped_lock lock(mutex_);
    const std::size_t number = steps_.size();
    steps_.push_back(action + " " + path);
    if (number == cut_ || (number > cut_ && (fault_ == Fault::kKill || action != "remove")))
      throw Error(Error::Kind::kIo, "cut at " + steps_[cut_]);
  }

  std::shared_ptr<Store> inner_;
  mutable std::mutex mutex_;
  std::vector<std::string> steps_;
  std::size_t cut_ = SIZE_MAX;
  Fault fault_ = Fault::kError;
};

}  // namespace tensorferry
