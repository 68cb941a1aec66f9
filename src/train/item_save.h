// Writes a tree as one item of a step that Orbax makes and commits.
#pragma once
#include "train/save.h"

namespace tensorferry {

struct ItemOptions {
  OrbaxOptions orbax;
  Resources resources;
  StagingLimit staging;   // the save counts the processes on a host itself
  int process_index = 0;  // JAX's
  // Returns the item's folder, once Orbax has made it. It may be called from any thread.
  std::function<Location()> folder;
  // Only the leader calls this, when it commits. It is Placement::orbax_tree_files.
  std::function<FileContents()> tree_files;
  FileContents model_files;
  Provenance model_record;
};

// Every process constructs it, and calls stage(), release() and finish(), which are those of a Save.
class ItemSave {
 public:
  // Takes one round of the group.
  ItemSave(Tree tree, ItemOptions options, std::shared_ptr<ProcessGroup> group);
  ItemSave(const ItemSave&) = delete;

  std::optional<std::string> stage();
  void release();
  // It lowers the priority of the calling thread, and frees the save's memory even if it throws.
  void finish();

  // Makes the save fail soon, in all processes. Any thread may call it.
  void cancel() { cancel_ = true; }

 private:
  std::shared_ptr<ProcessGroup> group_;
  std::atomic<bool> cancel_ = false;
  StagingLimit limit_;
  std::unique_ptr<Save> save_;
};

// Throws Error unless a file can be written into `folder`.
void require_writable(const Location& folder);

}  // namespace tensorferry
