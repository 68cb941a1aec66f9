// A store that forwards to another, and lets a test step in around every call.
#pragma once

#include "store/staging.h"

namespace tensorferry {

// What a real store does in several calls takes several here too: the removal of a folder or of many files,
// and in a bucket the move of a file.
class WatchedStore : public Store {
 public:
  explicit WatchedStore(std::shared_ptr<Store> inner) : inner_(std::move(inner)) {}

  [[nodiscard]] Traits traits() const override { return inner_->traits(); }
  std::string resolve(const std::string& path) override { return inner_->resolve(path); }
  bool replaceable(const std::string& folder) override { return inner_->replaceable(folder); }
  std::optional<std::int64_t> free_bytes(const std::string& folder) override {
    return inner_->free_bytes(folder);
  }

  std::optional<Entry> stat(const std::string& path) override {
    before_look(path);
    return inner_->stat(path);
  }

  std::vector<Entry> list(const std::string& folder) override {
    before_look(folder);
    return inner_->list(folder);
  }

  std::vector<Entry> list_files(const std::string& folder) override {
    if (traits().renames) return Store::list_files(folder);
    before_look(folder);
    return inner_->list_files(folder);
  }

  std::unique_ptr<InputFile> open(const std::string& path) override {
    before_look(path);
    std::unique_ptr<InputFile> file = inner_->open(path);
    return file ? std::make_unique<Input>(*this, std::move(file)) : nullptr;
  }

  std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size) override {
    before_change("create", path);
    return std::make_unique<Output>(*this, path, inner_->create(path, size));
  }

  std::unique_ptr<OutputFile> join(const std::string& path, std::int64_t size) override {
    before_change("join", path);
    return std::make_unique<Output>(*this, path, inner_->join(path, size));
  }

  std::unique_ptr<OutputFile> create_if(const std::string& path, std::int64_t size, bool joins,
                                        Approval approve) override {
    before_change(joins ? "join" : "create", path);
    return std::make_unique<Output>(*this, path, inner_->create_if(path, size, joins, std::move(approve)));
  }

  bool compare_and_swap(const std::string& path, const std::optional<std::string>& expected,
                        const std::optional<std::string>& wanted) override {
    return change(expected ? "swap" : "create", path,
                  [&] { return inner_->compare_and_swap(path, expected, wanted); });
  }

  bool move_file(const std::string& from, const std::string& to, const Approval& approve) override {
    if (traits().renames) return change("rename", to, [&] { return inner_->move_file(from, to, approve); });
    before_change("copy", to);
    const std::unique_ptr<InputFile> source = inner_->open(from);
    if (!source) return false;
    Entry seen = source->entry();
    std::vector<std::byte> content(seen.size);
    source->read(0, content);
    // A copy that is tried again after a conflict finds that its source is gone.
    struct SourceIsGone : std::exception {};
    const auto copy = inner_->create_if(to, seen.size, false, [&](const std::optional<Entry>& found) {
      approve(found);
      if (!inner_->stat(from)) throw SourceIsGone();
    });
    try {
      copy->write(0, content);
      copy->finish();
    } catch (const SourceIsGone&) {
      return false;
    }
    const Location file{inner_, from};
    seen.name = file.name();
    remove_files(file.parent().path, std::span(&seen, 1));
    return true;
  }

  void remove_files(const std::string& folder, std::span<const Entry> files) override {
    for (const Entry& file : files) {
      change("remove", folder + "/" + file.name,
             [&] { return inner_->remove_files(folder, std::span(&file, 1)), true; });
    }
  }

  void remove_empty(const std::string& folder) override {
    before_change("remove", folder);
    inner_->remove_empty(folder);
  }

  void drop_uploads(const std::string& path) override {
    before_change("remove", path);
    inner_->drop_uploads(path);
  }

  void remove(const std::string& path) override {
    for (const Entry& entry : list_if_present({inner_, path})) remove(path + "/" + entry.name);
    change("remove", path, [&] { return inner_->remove(path), true; });
  }

  std::shared_ptr<void> lock(const std::string& file) override {
    before_look(file);
    return inner_->lock(file);
  }

  Renamed rename(const std::string& from, const std::string& to) override {
    return change("rename", to, [&] { return inner_->rename(from, to); });
  }

  Renamed exchange(const std::string& a, const std::string& b) override {
    return change("exchange", b, [&] { return inner_->exchange(a, b); });
  }

  void sync(const std::string& folder) override {
    if (!traits().renames) return;
    before_change("sync", folder);
    inner_->sync(folder);
  }

 protected:
  // Each may throw.
  virtual void before_look(const std::string& /*path*/) {}
  virtual void before_change(const std::string& action, const std::string& path) = 0;
  virtual void after_change() {}
  virtual void after_read(MutableBytes /*bytes*/) {}

  const std::shared_ptr<Store> inner_;

 private:
  class Input final : public InputFile {
   public:
    Input(WatchedStore& store, std::unique_ptr<InputFile> inner) : store_(store), inner_(std::move(inner)) {}

    [[nodiscard]] const Entry& entry() const override { return inner_->entry(); }

    void read(std::int64_t offset, MutableBytes out) const override {
      inner_->read(offset, out);
      store_.after_read(out);
    }

   private:
    WatchedStore& store_;
    std::unique_ptr<InputFile> inner_;
  };

  class Output final : public OutputFile {
   public:
    Output(WatchedStore& store, std::string path, std::unique_ptr<OutputFile> inner)
        : store_(store), path_(std::move(path)), inner_(std::move(inner)) {}

    void write(std::int64_t offset, Bytes bytes) override {
      store_.before_change("write", path_);
      inner_->write(offset, bytes);
    }

    void finish() override {
      store_.change("finish", path_, [&] { return inner_->finish(), true; });
    }

    void flush() override {
      store_.before_change("flush", path_);
      inner_->flush();
    }

    void close() override { inner_->close(); }

   private:
    WatchedStore& store_;
    std::string path_;
    std::unique_ptr<OutputFile> inner_;
  };

  template <class Call>
  std::invoke_result_t<Call> change(const std::string& action, const std::string& path, Call call) {
    before_change(action, path);
    const auto result = call();
    after_change();
    return result;
  }
};

}  // namespace tensorferry
