// Opens a folder of TensorStore arrays that has no Orbax metadata, as Levanter and JAX's own serialization
// write them. The arrays are zarr, in an OCDBT database or in plain folders, and their keys give the tree.
#pragma once
#include "format/checkpoint.h"

namespace tensorferry::tensorstore {

// Returns whether `entries` are those of a folder that holds Levanter's steps, such as step-1000.
[[nodiscard]] bool is_run(const Location& folder, const std::vector<Entry>& entries);

// Opens `folder` if its `entries` show an OCDBT database of arrays, a step of Levanter's or a run of them.
// Throws Error if that is unfinished, or lacks an array that it lists.
[[nodiscard]] std::optional<Checkpoint> open_marked(const Location& folder, const std::vector<Entry>& entries,
                                                    const Selection& selection);

// Looks for arrays in the folders below `folder`. Returns nullopt if it finds none, or finds that they belong
// to checkpoints further in.
[[nodiscard]] std::optional<Checkpoint> open_unmarked(const Location& folder, const Selection& selection);

}  // namespace tensorferry::tensorstore
