// Presents a tree in the memory of a running job as the checkpoint that saving it would give.
//
// Shards in this process's host memory are read where they are. Any other array is cut into blocks, which a
// BlockServer (block_server.h) fetches on demand. The planner sees each block as a chunk that is read whole.
#pragma once
#include "format/checkpoint.h"
#include "ops/convert/block_server.h"
#include "tensorferry/convert.h"

namespace tensorferry {

// All holders of the tree call its constructor and its methods together, and an error in one is thrown in
// all.
class LiveTree {
 public:
  // `tree` has the caller's shards, as for a save, and `metadata` is the JSON object that a save would store.
  // Throws Error if the processes do not hold one tree.
  LiveTree(Tree tree, const std::string& metadata, TreeHolders holders, const Resources& resources);
  LiveTree(const LiveTree&) = delete;

  // Its tensors can be read only by the job of run(), and must not outlive this object.
  [[nodiscard]] const Checkpoint& checkpoint() const { return checkpoint_; }
  // Returns checkpoint() if `options` name it as their adapter, as base_or_itself() may, and otherwise null.
  [[nodiscard]] const Checkpoint* as_adapter_of(const ConvertOptions& options) const {
    return options.adapter.path == checkpoint_.location.path ? &checkpoint_ : nullptr;
  }
  // Returns `resources` less the memory that the blocks take.
  [[nodiscard]] Resources for_engine(Resources resources) const;

  // Runs `job`, which may read any tensors. The jobs of the processes need not read the same ones.
  void run(const std::function<void()>& job) { server_.serve(job); }
  // Runs `job` in the first process only, and returns its result in all.
  [[nodiscard]] std::string run_in_first(const std::function<std::string()>& job);

  // Throws Error unless all processes pass the same `value`. `what` names it.
  void require_agreement(const std::string& value, std::string_view what) const;

 private:
  struct Terms {
    int first_rank = 0;  // the rank of the process whose index is 0
    std::int64_t block_bytes = 0;
  };

  [[nodiscard]] static Terms agree_on_terms(Tree& tree, const TreeHolders& holders,
                                            const Resources& resources);

  TreeHolders holders_;
  Terms terms_;
  BlockServer server_;
  bool fetches_blocks_ = false;
  Checkpoint checkpoint_;
};

}  // namespace tensorferry
