// Stored arrays that live in memory.
#pragma once
#include <memory>

#include "core/source.h"

namespace tensorferry {

// Owns a copy of `bytes`, which are in C order. With no bytes, every element is zero.
[[nodiscard]] std::shared_ptr<const Source> memory_source(std::string name, DType dtype, const Shape& shape,
                                                          Bytes bytes);

// Reads `pattern` over and over, or zeros if it is empty.
[[nodiscard]] std::unique_ptr<ChunkReader> repeat_reader(Bytes pattern);

}  // namespace tensorferry
