// Stored arrays that live in memory.
#pragma once
#include <memory>

#include "core/source.h"

namespace tensorferry {

// Returns a source that owns a copy of `bytes`, which are in C order. If `bytes` is empty, every element is
// zero.
[[nodiscard]] std::shared_ptr<const Source> memory_source(std::string name, DType dtype, const Shape& shape,
                                                          Bytes bytes);

// Returns a reader that repeats `pattern`, or gives zeros if it is empty.
[[nodiscard]] std::unique_ptr<ChunkReader> repeat_reader(Bytes pattern);

}  // namespace tensorferry
