// The vectorized transposition, dispatched at run time to the best instruction set.
#pragma once
#include <cstddef>
#include <cstdint>
#include <span>

namespace tensorferry {

// Element c of the row that starts at `from + rows[r]` becomes element r of the row that starts at
// `to + columns[c]`. Elements are 1, 2, 4 or 8 bytes long.
void transpose_matrix(const std::byte* from, std::span<const std::int64_t> rows, std::byte* to,
                      std::span<const std::int64_t> columns, std::int64_t element_size);

}  // namespace tensorferry
