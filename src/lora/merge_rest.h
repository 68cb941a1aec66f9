// Merges an adapter into the parts that an export has taken from its original (weights/original.h).
#pragma once
#include "lora/merge.h"
#include "weights/export.h"

namespace tensorferry::lora {

// `merged` is the result of merge_named() on the export's source, and no longer lists as left out what is
// merged here. Only the tensors of `out` that are in `taken` change.
void merge_into_rest(const std::set<Path>& taken, ConvertOptions options, Merged& merged, Converted& out);

}  // namespace tensorferry::lora
