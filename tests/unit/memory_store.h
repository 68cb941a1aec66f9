// Stores in memory: a disk that can lose its power, and a bucket. Paths are absolute.
#pragma once
#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>

#include "core/error.h"
#include "core/text.h"
#include "store/staging.h"

namespace tensorferry {

// With `renames` it promises no more than POSIX: content is durable once its file is finished, and a name
// once its folder is synced. Without, a file appears when it is finished, and a folder only while it has one.
class MemoryStore final : public Store {
 public:
  explicit MemoryStore(const Traits& traits = {}) : traits_(traits) {}

  // Unfinished files lose their content. Each change of names that was not synced stays if `survives()`.
  void lose_power(const std::function<bool()>& survives = [] { return false; }) {
    const Lock lock(mutex_);
    for (const Change& change : std::exchange(unsynced_, {})) {
      if (!traits_.renames || survives()) apply(change, &Node::durable);
    }
    revert(*root_);
  }

  [[nodiscard]] Traits traits() const override { return traits_; }

  std::optional<Entry> stat(const std::string& path) override {
    const Lock lock(mutex_);
    const NodePtr node = find(path);
    return node ? std::optional(node->entry(name_in(path))) : std::nullopt;
  }

  std::vector<Entry> list(const std::string& folder) override {
    const Lock lock(mutex_);
    std::vector<Entry> entries;
    if (!existing(folder)->is_folder) throw refusal(folder + " is a file");
    for (const auto& [name, node] : existing(folder)->names) entries.push_back(node->entry(name));
    return entries;
  }

  std::unique_ptr<InputFile> open(const std::string& path) override {
    const Lock lock(mutex_);
    const NodePtr node = find(path);
    if (node && node->is_folder) throw invalid("{} is not a regular file", printable(path));
    return node ? std::make_unique<Input>(node) : nullptr;
  }

  std::string resolve(const std::string& path) override { return path; }
  std::optional<std::int64_t> free_bytes(const std::string& /*folder*/) override { return std::nullopt; }

  std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t /*size*/) override {
    const Lock lock(mutex_);
    const auto node = std::make_shared<Node>();
    if (traits_.renames) link(path, node);
    return std::make_unique<Output>(*this, path, node);
  }

  std::unique_ptr<OutputFile> join(const std::string& path, std::int64_t size) override {
    return create_if(path, size, true, {});
  }

  std::unique_ptr<OutputFile> create_if(const std::string& path, std::int64_t size, bool joins,
                                        Approval approve) override {
    Lock lock(mutex_);
    if (traits_.renames && !joins) require_approval(path, approve, lock);
    NodePtr node = joins && unfinished_.contains(path) ? unfinished_.at(path) : nullptr;
    if (joins && !node) node = find(path);
    const bool is_finished = node && node == find(path) && !traits_.renames;
    if (is_finished && std::ssize(node->content) != size) node = nullptr;
    if (!node && traits_.renames) return create(path, size);
    lock.unlock();
    if (node && approve) approve(std::nullopt);
    if (node && is_finished) return std::make_unique<Finished>();
    return std::make_unique<Output>(*this, path, node ? node : std::make_shared<Node>(), std::move(approve));
  }

  bool compare_and_swap(const std::string& path, const std::optional<std::string>& expected,
                        const std::optional<std::string>& wanted) override {
    const Lock lock(mutex_);
    const NodePtr old = find(path);
    if (old ? old->is_folder || old->content != expected : expected.has_value()) return false;
    if (!wanted) return remove(path), sync_if_present(folder_of(path)), true;
    const NodePtr node = old ? old : std::make_shared<Node>();
    node->flushed = node->content = *wanted;
    node->version = ++writes_;
    link(path, node);
    for (std::string folder = path; !folder.empty();) sync(folder = folder_of(folder));
    return true;
  }

  bool move_file(const std::string& from, const std::string& to, const Approval& approve) override {
    for (std::optional<Entry> approved;;) {
      Lock lock(mutex_);
      const NodePtr node = find(from);
      if (!node) return false;
      const std::optional<Entry> found = stat(to);
      if (!found || (approved && is_same_file(*approved, *found))) {
        record({binding(to, node), binding(from, nullptr)});
        drop_if_implied(folder_of(from));
        return true;
      }
      lock.unlock();
      approve(approved = found);
    }
  }

  void remove_files(const std::string& folder, std::span<const Entry> files) override {
    const Lock lock(mutex_);
    for (const Entry& file : files) {
      const std::string path = (folder == "/" ? "" : folder) + "/" + file.name;
      if (const std::optional<Entry> now = stat(path); now && is_same_file(*now, file)) remove(path);
    }
  }

  void remove_empty(const std::string& folder) override {
    const Lock lock(mutex_);
    const NodePtr node = find(folder);
    if (!node || !node->is_folder) return;
    for (const Entry& entry : list(folder)) remove_empty(folder + "/" + entry.name);
    if (node->names.empty() && node != root_) remove(folder);
  }

  void drop_uploads(const std::string& path) override {
    const Lock lock(mutex_);
    std::erase_if(unfinished_, [&](const auto& file) { return (file.first + "/").starts_with(path + "/"); });
  }

  void remove(const std::string& path) override {
    const Lock lock(mutex_);
    if (!find(path)) return;
    link(path, nullptr);
    drop_if_implied(folder_of(path));
  }

  std::shared_ptr<void> lock(const std::string& file) override {
    const Lock lock = lock_to_rename();
    const NodePtr node = find(file);
    if (!node || !node->holder.expired()) return nullptr;
    const auto held = std::make_shared<bool>();
    node->holder = held;
    return held;
  }

  bool replaceable(const std::string& folder) override {
    const Lock lock = lock_to_rename();
    return find(folder) != root_;
  }

  Renamed rename(const std::string& from, const std::string& to) override {
    const Lock lock = lock_to_rename();
    const NodePtr node = find(from);
    if (!node || !find(folder_of(to))) return Renamed::kAbsent;
    if (const NodePtr old = find(to); old && !(node->is_folder && old->is_folder && old->names.empty()))
      return Renamed::kTaken;
    record({binding(to, node), binding(from, nullptr)});
    return Renamed::kDone;
  }

  Renamed exchange(const std::string& a, const std::string& b) override {
    const Lock lock = lock_to_rename();
    if (!find(a) || !find(b)) return Renamed::kAbsent;
    record({binding(a, existing(b)), binding(b, existing(a))});
    return Renamed::kDone;
  }

  void sync(const std::string& folder) override {
    const Lock lock(mutex_);
    if (!traits_.renames) return;
    const NodePtr node = existing(folder);
    std::erase_if(unsynced_, [&](const Change& change) {
      const bool is_here = change.front().folder == node;
      if (is_here) apply(change, &Node::durable);
      return is_here;
    });
  }

 private:
  using Lock = std::unique_lock<std::recursive_mutex>;
  struct Node;
  using NodePtr = std::shared_ptr<Node>;
  using Names = std::map<std::string, NodePtr>;

  struct Node {
    bool is_folder = false;
    Names names;
    Names durable;
    std::weak_ptr<void> holder;  // of its lock
    std::string content;
    std::map<std::int64_t, std::int64_t> parts;
    std::string flushed;  // what a power cut leaves of the content
    std::uint64_t version = 0;

    [[nodiscard]] Entry entry(const std::string& name) const {
      return {name, is_folder, std::ssize(content), version};
    }
  };

  struct Binding {
    NodePtr folder;
    std::string name;
    NodePtr node;  // null removes the name
  };
  // Happens whole or not at all. Syncing the folder of the first binding makes it durable.
  using Change = std::vector<Binding>;

  class Input final : public InputFile {
   public:
    explicit Input(NodePtr node) : node_(std::move(node)), entry_(node_->entry({})) {}
    [[nodiscard]] const Entry& entry() const override { return entry_; }

    void read(std::int64_t offset, MutableBytes out) const override {
      if (out.empty()) return;
      if (std::ssize(out) > entry_.size - offset) throw damaged("a file ends at byte {}", entry_.size);
      std::memcpy(out.data(), &node_->content[offset], out.size());
    }

   private:
    NodePtr node_;
    Entry entry_;
  };

  class Output final : public OutputFile {
   public:
    Output(MemoryStore& store, std::string path, NodePtr node, Approval approve = {})
        : store_(store), path_(std::move(path)), node_(std::move(node)), approve_(std::move(approve)) {}

    void write(std::int64_t offset, Bytes bytes) override {
      if (bytes.empty()) return;
      const Lock lock(store_.mutex_);
      node_->content.resize(std::max(node_->content.size(), offset + bytes.size()));
      std::memcpy(&node_->content[offset], bytes.data(), bytes.size());
      node_->version = ++store_.writes_;
      node_->parts[offset] = std::ssize(bytes);
    }

    void finish() override {
      Lock lock(store_.mutex_);
      std::int64_t end = 0;
      for (const auto& [offset, length] : node_->parts) {
        if (offset != end) throw refusal(path_ + " has parts that overlap or leave a gap");
        end += length;
        if (length < store_.traits_.min_part_bytes && end < std::ssize(node_->content))
          throw refusal(path_ + " has a part that is too small");
        const std::int64_t first = node_->parts.begin()->second;
        if (store_.traits_.needs_equal_parts &&
            (end < std::ssize(node_->content) ? length != first : length > first))
          throw refusal(path_ + " has parts of different sizes");
      }
      node_->flushed = node_->content;
      if (store_.traits_.renames) return;
      store_.require_approval(path_, approve_, lock);
      std::erase_if(store_.unfinished_, [&](const auto& upload) { return upload.second == node_; });
      node_->version = ++store_.writes_;
      store_.link(path_, node_);
    }

    void flush() override {
      Lock lock(store_.mutex_);
      node_->flushed = node_->content;
      if (store_.traits_.renames) return;
      if (approve_ && store_.unfinished_.contains(path_) && store_.unfinished_.at(path_) != node_) {
        lock.unlock();
        approve_(std::nullopt);
        lock.lock();
      }
      store_.unfinished_[path_] = node_;
    }

   private:
    MemoryStore& store_;
    std::string path_;
    NodePtr node_;
    Approval approve_;
  };

  class Finished final : public OutputFile {
    void write(std::int64_t /*offset*/, Bytes /*bytes*/) override {}
    void finish() override {}
    void flush() override {}
  };

  // Returns once `path` is free, or has a file that `approve` allows to go.
  void require_approval(const std::string& path, const Approval& approve, Lock& lock) {
    for (std::optional<Entry> approved, found; approve && (found = stat(path)); approved = found) {
      if (approved && is_same_file(*approved, *found)) break;
      lock.unlock();
      approve(found);
      lock.lock();
    }
  }

  // A bucket has a folder only while that has a file.
  void drop_if_implied(const std::string& folder) {
    if (!traits_.renames && !folder.empty() && existing(folder)->names.empty()) remove(folder);
  }

  void sync_if_present(const std::string& folder) {
    if (find(folder)) sync(folder);
  }

  static Error refusal(const std::string& why) { return {Error::Kind::kIo, printable(why)}; }
  static std::string folder_of(const std::string& path) { return path.substr(0, path.rfind('/')); }
  static std::string name_in(const std::string& path) { return path.substr(path.rfind('/') + 1); }

  static void apply(const Change& change, Names Node::*which) {
    for (const auto& [folder, name, node] : change) {
      Names& names = (*folder).*which;
      names.erase(name);
      if (node) names.emplace(name, node);
    }
  }

  static void revert(Node& node) {
    node.content = node.flushed;
    node.names = node.durable;
    for (const auto& [name, child] : node.names) revert(*child);
  }

  Lock lock_to_rename() {
    if (!traits_.renames) throw std::logic_error("a store without rename was asked for what it cannot do");
    return Lock(mutex_);
  }

  NodePtr find(const std::string& path) {
    if (path.size() <= 1) return root_;
    const NodePtr folder = find(folder_of(path));
    if (!folder) return nullptr;
    const auto found = folder->names.find(name_in(path));
    return found == folder->names.end() ? nullptr : found->second;
  }

  NodePtr existing(const std::string& path) {
    if (NodePtr node = find(path)) return node;
    throw refusal(path + " does not exist");
  }

  NodePtr make_folder(const std::string& path) {
    if (!find(path)) link(path, std::make_shared<Node>(Node{.is_folder = true}));
    if (!find(path)->is_folder) throw refusal(path + " is a file");
    return find(path);
  }

  Binding binding(const std::string& path, const NodePtr& node) {
    return {make_folder(folder_of(path)), name_in(path), node};
  }

  void link(const std::string& path, const NodePtr& node) { record({binding(path, node)}); }

  void record(const Change& change) {
    apply(change, &Node::names);
    unsynced_.push_back(change);
  }

  Traits traits_;
  std::recursive_mutex mutex_;
  NodePtr root_ = std::make_shared<Node>(Node{.is_folder = true});
  std::vector<Change> unsynced_;
  Names unfinished_;  // a bucket's uploads that can be joined, by path
  std::uint64_t writes_ = 0;
};

inline void put(const Location& file, std::string_view content) {
  write_file(file, std::as_bytes(std::span(content)));
}

// From path to content, for every file at or below `where`.
using Files = std::map<std::string, std::string>;

inline Files files_at(const Location& where) {
  if (where.is_file()) return {{where.path, where.read(kGiB)}};
  Files files;
  if (!where.is_folder()) return files;
  for (const Entry& entry : where.list()) files.merge(files_at(where / entry.name));
  return files;
}

}  // namespace tensorferry
