// Decides which process of a job writes each chunk of a tree that is sharded across them.
#pragma once
#include "core/process_group.h"
#include "core/tree.h"
#include "format/orbax/writer.h"

namespace tensorferry {

// Every tensor of `tree` is a stored array. A process that holds none of the tree passes an empty one. Throws
// Error, on all processes, if their trees or `version`s differ, or if a chunk is held by none, unless the
// tree `is_piece`.
[[nodiscard]] orbax::ChunkOwnership assign_chunks(const Tree& tree, const std::string& version, bool is_piece,
                                                  ProcessGroup& group);

}  // namespace tensorferry
