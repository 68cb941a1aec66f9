#include "engine/fill.h"

#include <algorithm>

#include "core/error.h"
#include "engine/rounded.h"
#include "engine/run.h"
#include "engine/slab_sink.h"
#include "view/views.h"

namespace tensorferry {
namespace {

// Returns the requested box as a view. Throws Error for a box of the wrong rank or out of bounds.
Tensor cut_out(const Request& request) {
  Tensor tensor = request.leaf->tensor;
  const Box& box = request.box;
  if (!tensor || box.origin.size() != tensor.shape().size() || box.shape.size() != box.origin.size())
    throw invalid("{} has no box of the shape {}", printable(request.leaf->path), format_shape(box.shape));
  for (int axis = 0; axis < tensor.rank(); ++axis)
    tensor = slice(tensor, axis, box.origin[axis], box.origin[axis] + box.shape[axis]);
  return tensor;
}

Tensor cut_out_for_buffer(const Request& request) {
  Tensor tensor = cut_out(request);
  if (tensor.bytes() != std::ssize(request.buffer))
    throw invalid("a buffer for {} has the wrong size", printable(request.leaf->path));
  return tensor;
}

class BufferSink final : public SlabSink {
 public:
  BufferSink(std::vector<Tensor> tensors, const std::vector<Request>& requests)
      : SlabSink(std::move(tensors), 1), requests_(requests) {}

  [[nodiscard]] Unit unit(std::int64_t number) const override {
    Unit unit = SlabSink::unit(number);
    const Segment& slab = unit.segments.front();
    const Tensor& tensor = tensors()[slab.tensor];
    unit.memory = &requests_[slab.tensor]
                       .buffer[dot(slab.box.origin, strides_of(tensor.shape(), size_of(tensor.dtype())))];
    return unit;
  }

 private:
  const std::vector<Request>& requests_;
};

}  // namespace

std::vector<Rounded> fill(const std::vector<Request>& requests, const Resources& resources,
                          LinkHistory* link) {
  BufferSink sink(mapped(requests, cut_out_for_buffer), requests);
  Plan plan = make_plan(sink, resources);
  plan.link = link;
  const std::vector<Loss> losses = run(sink, plan, resources);
  return rounded_of(sink.tensors(), losses, [&](std::size_t i) { return join(requests[i].leaf->path); });
}

std::vector<ChunkId> chunks_to_fill(const std::vector<Request>& requests) {
  std::vector<ChunkId> chunks;
  Transfers transfers;
  for (const Request& request : requests) {
    transfers.clear();
    lower(cut_out(request), whole(request.box.shape), request.box.shape, 0, transfers);
    for (const Transfer& transfer : transfers) chunks.emplace_back(transfer.source, transfer.chunk);
  }
  std::ranges::sort(chunks);
  chunks.erase(std::unique(chunks.begin(), chunks.end()), chunks.end());
  return chunks;
}

void read_through(const Tree& tree, const Resources& resources) {
  SlabSink sink(tensors_of(tree), 1);
  run(sink, make_plan(sink, resources), resources);
}

}  // namespace tensorferry
