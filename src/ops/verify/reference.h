// What a checkpoint is compared with: recorded logits, or another checkpoint that runs in lockstep with it.
#pragma once
#include "forward/loaded_network.h"

namespace tensorferry {

// Holds logits that another implementation computed, from safetensors or MaxText's golden JSON Lines.
// Each token is a row, and the sequences are concatenated.
struct Recording {
  std::vector<std::int64_t> ids;
  std::vector<std::int64_t> positions;  // each token's position in its sequence
  Tensor logits;                        // [rows, vocabulary]
  Tensor states;                // [layers + 1, rows, width]: the embedding and each layer's output; or unset
  std::int64_t held_bytes = 0;  // the memory that this recording occupies
};

// JSON Lines are read into memory, and refused if their logits take more than `memory`.
[[nodiscard]] Recording open_recording(const Location& file, std::int64_t memory);

class Reference {
 public:
  virtual ~Reference() = default;

  // Returns the hidden state after a stage of the checkpoint's network, or null. Call it for every stage, in
  // order.
  [[nodiscard]] virtual const Rows* state_after(std::size_t stage) = 0;
  // Call this only after the last stage.
  [[nodiscard]] virtual Rows logits(std::int64_t first, std::int64_t last) = 0;

  std::vector<std::int64_t> ids;
  std::vector<std::int64_t> positions;
  std::int64_t vocabulary = 0;
  DType precision = DType::kFloat32;  // the dtype in which the reference was computed
  bool has_states = false;
  DType state_dtype = DType::kFloat32;
  bool is_finite = true;  // whether all values read so far are finite
};

// These throw Error if the reference comes from a different model. `network` must outlive the result.
[[nodiscard]] std::unique_ptr<Reference> recorded_reference(Recording recording, const Network& network,
                                                            const Resources& resources);
// Chooses tokens itself if `ids` is empty. `other` must outlive the result too.
[[nodiscard]] std::unique_ptr<Reference> running_reference(Network& other, const Network& network,
                                                           std::vector<std::int64_t> ids, ThreadPool& pool);

}  // namespace tensorferry
