// Reads logits that another implementation computed, from safetensors or MaxText's golden JSON Lines.
#pragma once
#include "core/tree.h"
#include "store/store.h"

namespace tensorferry {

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

}  // namespace tensorferry
