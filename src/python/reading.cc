#include "python/reading.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <future>
#include <numeric>

#include "core/error.h"
#include "core/stop.h"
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

bool is_remote(const Tree& tree) {
  return std::ranges::any_of(tree, [](const Leaf& leaf) {
    return leaf.tensor && std::ranges::any_of(sources_of(leaf.tensor), &Source::is_remote);
  });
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
  const Budget budget = budget_of(resources);
  resources.memory = budget.memory_bytes - reserved_bytes;
  resources.cancel = call.cancel();
  // Towards its end a window has too few requests left to fill a link, so two are downloaded at once.
  const bool reads_both = reserved_bytes > 0 && is_remote(self.tree);
  Resources each = resources;
  if (reads_both) {
    each.memory /= 2;
    each.threads = (budget.threads + 1) / 2;
  }

  std::unique_ptr<Window> newer;
  std::unique_ptr<Window> older;
  const std::function<void()> advance = [&] {
    older = std::move(newer);
    const nb::object next = nb::builtins()["next"](windows, nb::none());
    if (next.is_none()) return;
    newer = std::make_unique<Window>(self, next[0]);
    newer->is_streamed = nb::cast<bool>(next[1]);
  };
  const std::function<void()> hand_over = [&] {
    if (older) deliver(older->buffers.views);
    older.reset();
  };
  std::vector<Rounded> rounded;
  call.run([&] {
    const StopScope::Context context = StopScope::current();
    ChunkCursors cursors(resources);
    LinkHistory link;
    std::future<std::vector<Rounded>> older_read;
    const auto await_older = [&] {
      if (older_read.valid()) append(rounded, older_read.get());
    };
    for (call.call_back(advance); newer; call.call_back(advance)) {
      if (newer->is_streamed || !reads_both) await_older();
      if (newer->is_streamed) {
        std::future<void> delivery = std::async(std::launch::async, [&] { call.call_back(hand_over); });
        append(rounded, cursors.fill(newer->requests));
        delivery.get();
        continue;
      }
      cursors.finish();
      auto newer_read = std::async(std::launch::async, [&, &requests = newer->requests] {
        StopScope::inherit(context);
        return fill(requests, each, &link);
      });
      await_older();
      call.call_back(hand_over);
      older_read = std::move(newer_read);
    }
    await_older();
    cursors.finish();
  });
  hand_over();
  return notes_on(rounded);
}

}  // namespace tensorferry::python
