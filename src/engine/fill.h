// Reads boxes of tensors straight into the caller's buffers.
#pragma once
#include <vector>

#include "core/tree.h"
#include "engine/concurrency.h"
#include "tensorferry/convert.h"

namespace tensorferry {

struct Request {
  const Leaf* leaf;
  Box box;
  MutableBytes buffer;  // gets the box in C order
};

// Returns the tensors whose values were rounded on the way. If it throws, the buffers hold nothing of use.
// A series of calls makes fewer requests to a remote store if they share a `link`.
std::vector<Rounded> fill(const std::vector<Request>& requests, const Resources& resources,
                          LinkHistory* link = nullptr);

// Returns the stored chunks that fill() would read, sorted and without repeats. It reads nothing, and ignores
// the requests' buffers.
[[nodiscard]] std::vector<ChunkId> chunks_to_fill(const std::vector<Request>& requests);

// Reads all of `tree` and discards the data. Throws Error if it is damaged.
void read_through(const Tree& tree, const Resources& resources);

}  // namespace tensorferry
