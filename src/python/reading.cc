#include "python/reading.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <future>
#include <numeric>

#include "core/error.h"
#include "core/text.h"
#include "engine/budget.h"
#include "engine/chunk_cursors.h"
#include "engine/fill.h"
#include "format/tiling.h"
#include "python/buffers.h"
#include "python/interruptible.h"
#include "view/lower.h"

namespace tensorferry::python {
namespace {

std::vector<std::string> notes_on(const std::vector<Rounded>& rounded) {
  if (rounded.empty()) return {};
  std::int64_t values = 0;
  for (const Rounded& tensor : rounded) {
    values += tensor.values;
    if (tensor.overflowed == 0) continue;
    throw advise(mismatch("{} has {} that the target's dtype cannot hold, and that would become Inf",
                          printable(tensor.name), counted(tensor.overflowed, "value")),
                 {}, "give the target a wider dtype");
  }
  return {
      fmt::format("{} rounded, beginning in {}", counted(values, "value"), printable(rounded.front().name))};
}

// Boxes with a new buffer for each. It is made and destroyed with the GIL.
struct Window {
  Window(const Checkpoint& checkpoint, nb::handle boxes) {
    std::vector<std::int64_t> sizes;
    for (const nb::handle box : boxes) {
      const Leaf& leaf = checkpoint.tree.at(nb::cast<std::size_t>(box[0]));
      requests.push_back({&leaf, {shape_from(box[1]), shape_from(box[2])}, {}});
      sizes.push_back(volume(requests.back().box.shape) * size_of(leaf.tensor.dtype()));
    }
    buffers = allocate_buffers(sizes);
    for (std::size_t i = 0; i < requests.size(); ++i) requests[i].buffer = buffers.bytes[i];
  }

  std::vector<Request> requests;
  Buffers buffers;
  bool is_streamed = false;
};

}  // namespace

nb::tuple chunking_of(const Checkpoint& self, std::size_t index) {
  const Tensor& tensor = self.tree.at(index).tensor;
  const Shape distances = stored_distances(tensor);
  Shape axes(tensor.rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::stable_sort(axes, std::greater<>(), [&](std::int64_t axis) { return distances[axis]; });

  Transfers first;
  const Shape point(tensor.rank(), 1);
  if (tensor.bytes() > 0) lower(tensor, whole(point), point, 0, first);
  if (first.empty() || first.front().source->access() == Source::Access::kRandom)
    return nb::make_tuple(nb::none(), shape_tuple(axes), nb::none());
  const Source* source = first.front().source;
  // A leaf that is all of a stored array has no other to share its chunks with.
  const bool is_part = tensor.shape() != source->grid().shape;
  const nb::object key = nb::make_tuple(reinterpret_cast<std::uintptr_t>(source), first.front().chunk);
  return nb::make_tuple(shape_tuple(chunk_shape_in(tensor)), shape_tuple(axes), is_part ? key : nb::none());
}

nb::tuple read_boxes(const Checkpoint& self, const nb::list& boxes, Resources resources) {
  const Window window(self, boxes);
  std::vector<Rounded> rounded;
  interruptibly(resources, [&] { rounded = fill(window.requests, resources); });
  return nb::make_tuple(window.buffers.views, notes_on(rounded));
}

std::vector<std::string> read_windows(const Checkpoint& self, const nb::object& windows,
                                      const nb::callable& deliver, std::int64_t reserved_bytes,
                                      Resources resources) {
  Interruptible call;
  resources.memory = budget_of(resources).memory_bytes - reserved_bytes;
  resources.cancel = call.cancel();
  std::optional<Window> reading;
  std::optional<Window> filled;
  const std::function<void()> advance = [&] {
    filled = std::exchange(reading, std::nullopt);
    const nb::object next = nb::builtins()["next"](windows, nb::none());
    if (!next.is_none()) reading.emplace(self, next[0]).is_streamed = nb::cast<bool>(next[1]);
  };
  const std::function<void()> hand_over = [&] {
    if (filled) deliver(filled->buffers.views);
    filled.reset();
  };
  std::vector<Rounded> rounded;
  call.run([&] {
    ChunkCursors cursors(resources);
    for (call.call_back(advance); reading; call.call_back(advance)) {
      std::future<void> delivery;
      if (filled) delivery = std::async(std::launch::async, [&] { call.call_back(hand_over); });
      if (!reading->is_streamed) cursors.finish();
      append(rounded,
             reading->is_streamed ? cursors.fill(reading->requests) : fill(reading->requests, resources));
      if (delivery.valid()) delivery.get();
    }
    cursors.finish();
  });
  hand_over();
  return notes_on(rounded);
}

}  // namespace tensorferry::python
