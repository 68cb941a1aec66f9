// The executor fills a Sink's units on threads, and overlaps reads, computing and writes. It follows a Plan
// (plan.h), which groups the units into batches within a Budget. compare.h and fill.h are jobs built on both.
//
//   batch starts  -->  to_read_  -->  to_encode_  -->  to_write_  -->  batch ends
//
// A batch starts once the Arena has space for its buffers, and queues a task for each read of a chunk. A unit
// is encoded once all its reads have passed their checksums, and is then written. The batch frees its buffers
// after its last write. A thread prefers a later stage to an earlier one, which keeps few buffers in use.
//
// Remote data is downloaded ahead (downloads.h). A batch then starts, and a read is queued, when its data has
// arrived.
#pragma once
#include <map>

#include "engine/plan.h"
#include "tensorferry/error.h"

namespace tensorferry {

// Is called for each tensor that reads a damaged chunk, one call at a time. The units that need that chunk
// are dropped.
using DamageHandler = std::function<void(std::size_t tensor, const Error& error)>;

// Is called for each unit once it is written, on the thread that wrote it, with the values that each tensor
// lost in it.
using UnitHandler = std::function<void(std::int64_t number, const std::map<std::size_t, Loss>& losses)>;

// Throws Error that names the tensors whose files are absent or truncated. Returns a note if chunks were
// never stored. Reads no tensor data.
[[nodiscard]] std::vector<std::string> survey(const std::vector<Tensor>& tensors);

// Returns, for each of the sink's tensors, the values that its arithmetic lost. With no `on_damage`, the
// first error stops the run and is thrown.
std::vector<Loss> run(Sink& sink, const Plan& plan, const Resources& resources,
                      const DamageHandler& on_damage = {}, const UnitHandler& on_written = {});

}  // namespace tensorferry
