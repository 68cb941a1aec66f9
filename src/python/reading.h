// The methods of Checkpoint that read boxes of its leaves. A box is a leaf's index, an origin and a shape.
#pragma once
#include "python/bindings.h"

namespace tensorferry::python {

// Returns how a leaf is stored: the shape of the chunks that are read whole, or None if any part can be read
// alone; its axes from the outermost in storage to the innermost; and a key that is equal for leaves which
// begin in the same such chunk, or None.
[[nodiscard]] nb::tuple chunking_of(const Checkpoint& self, std::size_t index);

// Returns the bytes of each box, and notes on rounding.
[[nodiscard]] nb::tuple read_boxes(const Checkpoint& self, const nb::list& boxes, Resources resources);

// Reads one window after another, and returns notes on rounding. `windows` yields a list of boxes, and
// whether they are a part of a chunk that the next window continues. `deliver` is given the bytes of each box
// of a window, on the caller's thread, while the next window is read. No more than two exist at once. The
// engine leaves `reserved_bytes` of the budget to the windows. If this throws, nothing that was delivered may
// be trusted.
[[nodiscard]] std::vector<std::string> read_windows(const Checkpoint& self, const nb::object& windows,
                                                    const nb::callable& deliver, std::int64_t reserved_bytes,
                                                    Resources resources);

}  // namespace tensorferry::python
