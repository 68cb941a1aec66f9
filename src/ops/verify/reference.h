// What a checkpoint is held against: recorded logits, or another checkpoint that runs in step with it.
#pragma once
#include "forward/loaded_network.h"
#include "ops/verify/recording.h"

namespace tensorferry {

class Reference {
 public:
  virtual ~Reference() = default;

  // The hidden state after a stage of the checkpoint's network, or null. Ask for all stages, in their order.
  [[nodiscard]] virtual const Rows* state_after(std::size_t stage) = 0;
  // After the last stage.
  [[nodiscard]] virtual Rows logits(std::int64_t first, std::int64_t last) = 0;

  std::vector<std::int64_t> ids;
  std::vector<std::int64_t> positions;
  std::int64_t vocabulary = 0;
  DType precision = DType::kFloat32;  // in which it was computed
  bool has_states = false;
  DType state_dtype = DType::kFloat32;
  bool is_finite = true;  // as far as it has been read
};

// These throw Error if the reference is that of another model than `network`, which outlives the result.
[[nodiscard]] std::unique_ptr<Reference> recorded_reference(Recording recording, const Network& network,
                                                            const Resources& resources);
// With no `ids` it chooses some. `other` outlives the result too.
[[nodiscard]] std::unique_ptr<Reference> running_reference(Network& other, const Network& network,
                                                           std::vector<std::int64_t> ids, ThreadPool& pool);

}  // namespace tensorferry
