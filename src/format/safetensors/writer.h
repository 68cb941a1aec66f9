// Writes a tree's tensors as safetensors. The same tree gives the same bytes.
#pragma once
#include "format/writer.h"

namespace tensorferry::safetensors {

// Every leaf of `tree` must be a tensor. With a `file` name, all go into that file. Without one, they go into
// model.safetensors, or into shards with an index.
[[nodiscard]] std::unique_ptr<Writer> make_writer(const Tree& tree, const Store::Traits& traits,
                                                  const std::string& file);

}  // namespace tensorferry::safetensors
