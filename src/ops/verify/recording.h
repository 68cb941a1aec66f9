// Logits that another implementation computed: safetensors, or MaxText's golden JSON Lines.
#pragma once
#include "core/tree.h"
#include "store/store.h"

namespace tensorferry {

// The sequences' tokens follow each other, as rows.
struct Recording {
  std::vector<std::int64_t> ids;
  std::vector<std::int64_t> positions;  // of each token in its sequence
  Tensor logits;                        // [rows, vocabulary]
  Tensor states;                // [layers + 1, rows, width]: the embedding and each layer's output; or unset
  std::int64_t held_bytes = 0;  // of memory
};

// JSON Lines are read into memory, and refused if their logits take more than `memory`.
[[nodiscard]] Recording open_recording(const Location& file, std::int64_t memory);

}  // namespace tensorferry
