#include "view/gather.h"

#include <algorithm>
#include <array>
#include <memory>

#include "core/error.h"
#include "kernel/copy.h"

namespace tensorferry {
namespace {

// Reading through a gap this short is cheaper than asking twice.
constexpr std::int64_t kShortGap = 4 * kKiB;
// This limit applies where the gap has to be read anyway, for a checksum or a decoder.
constexpr std::int64_t kShortStreamedGap = 32 * kKiB;

Strides byte_strides(const Walk& walk, const Shape& strides) {
  Strides loops;
  for (const Walk::Loop& loop : walk.loops)
    loops.push_back({loop.count, loop.step * strides[loop.axis], loop.to});
  return loops;
}

// Returns the bounding box of `transfers`, extended over the short gaps between its rows.
Box box_to_read(std::span<const Transfer> transfers, const Shape& strides) {
  const Box chunk = transfers.front().source->grid().box(transfers.front().chunk);
  Box box = hull_of(transfers);
  const bool is_streamed = transfers.front().source->access() != Source::Access::kRandom;
  const std::int64_t gap = is_streamed ? kShortStreamedGap : kShortGap;
  bool has_rows = false;
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    if (has_rows && (chunk.shape[axis] - box.shape[axis]) * strides[axis] <= gap) {
      box.origin[axis] = 0;
      box.shape[axis] = chunk.shape[axis];
    }
    has_rows = has_rows || box.shape[axis] > 1;
  }
  return box;
}

// Cuts `hull` into stretches, inside which no gap is worth a second request.
struct Stretches {
  Stretches(const Box& hull, const Shape& strides, std::int64_t size)
      : grid{hull.shape, Shape(strides.size(), 1)}, bytes(size) {
    for (std::size_t axis = strides.size(); axis-- > 0;) {
      if (hull.shape[axis] > 1 && strides[axis] - bytes > kRemoteRunBytes) break;
      bytes += (hull.shape[axis] - 1) * strides[axis];
      grid.cell[axis] = hull.shape[axis];
    }
  }

  Grid grid;
  std::int64_t bytes;  // from the start of a stretch to its end
};

// Reads a box from its front to its back, and tells the reader of each range before it begins.
class HullReader {
 public:
  HullReader(ChunkReader& reader, const Box& hull, const Shape& strides, std::int64_t size)
      : reader_(reader), stretch_(Stretches(hull, strides, size).bytes) {}

  void read(std::int64_t offset, MutableBytes out) {
    if (offset >= end_) {
      reader_.expect(offset, stretch_);
      end_ = offset + stretch_;
    }
    reader_.read(offset, out);
  }

 private:
  ChunkReader& reader_;
  std::int64_t stretch_;
  std::int64_t end_ = 0;
};

// Packs `box` of the chunk into `out`.
void read_runs(HullReader& reader, const Box& box, const Shape& strides, std::int64_t size, std::byte* out) {
  Strides loops = byte_strides(walk_box(box, strides_of(box.shape, size), 0), strides);
  const std::int64_t run = simplify(loops, size);
  const std::int64_t start = dot(box.origin, strides);
  for_each_offset(loops, [&](std::int64_t from, std::int64_t to) {
    reader.read(start + from, MutableBytes(out + to, run));
  });
}

// Copies and applies `steps`, block by block through two small buffers: pack, compute, place.
Loss copy_with_steps(const std::byte* from, DType dtype, const Steps& steps, std::byte* to, Strides loops) {
  constexpr std::int64_t kBlock = 16 * kKiB;
  constexpr std::int64_t kLine = 64;
  alignas(64) std::array<std::byte, kBlock * sizeof(double)> packed;
  alignas(64) std::array<std::byte, kBlock * sizeof(float)> computed;
  const std::int64_t in_size = size_of(dtype);
  const std::int64_t out_size = size_of(steps.back().result);

  // A block first spans a cache line on each side, then grows along the source.
  std::ranges::sort(loops, std::greater<>(), &Stride::from);
  Grid blocks{Shape(loops.size()), Shape(loops.size(), 1)};
  std::ranges::transform(loops, blocks.shape.begin(), &Stride::count);
  const auto grow = [&](std::size_t i, std::int64_t wanted) {
    const std::int64_t room = kBlock / (volume(blocks.cell) / blocks.cell[i]);
    blocks.cell[i] = std::max(blocks.cell[i], std::min({wanted, room, loops[i].count}));
  };
  for (std::size_t i = 0; i < loops.size(); ++i) grow(i, kLine * out_size / loops[i].to);
  for (std::size_t i = loops.size(); i-- > 0;) grow(i, kBlock);

  Loss loss;
  for (std::int64_t number = 0, count = blocks.size(); number < count; ++number) {
    const Box block = blocks.box(number);
    const Shape dense = strides_of(block.shape);
    const std::byte* source = from;
    std::byte* target = to;
    Strides pack;
    Strides place;
    for (std::size_t i = 0; i < loops.size(); ++i) {
      source += block.origin[i] * loops[i].from;
      target += block.origin[i] * loops[i].to;
      pack.push_back({block.shape[i], loops[i].from, dense[i] * in_size});
      place.push_back({block.shape[i], dense[i] * out_size, loops[i].to});
    }
    strided_copy(source, packed.data(), in_size, std::move(pack));
    loss += apply_steps(packed.data(), dtype, steps, computed.data(), volume(block.shape));
    strided_copy(computed.data(), target, out_size, std::move(place));
  }
  return loss;
}

void deliver(Transfer& transfer, const Box& slab, const std::byte* window) {
  const DType dtype = transfer.source->dtype();
  const Shape strides = strides_of(slab.shape, size_of(dtype));
  for (const Walk& part : clip(transfer.walk, slab)) {
    const std::byte* from = window + dot(part.origin, strides);
    std::byte* to = transfer.buffer + part.to;
    if (transfer.steps.empty()) {
      strided_copy(from, to, size_of(dtype), byte_strides(part, strides));
    } else {
      transfer.loss += copy_with_steps(from, dtype, transfer.steps, to, byte_strides(part, strides));
    }
  }
}

// Reads a transfer that is contiguous on both sides straight into its buffer. Returns false for any other,
// and for one with arithmetic.
bool read_in_place(const Transfer& transfer, ChunkReader& reader, const Shape& strides, std::int64_t size) {
  Strides loops = byte_strides(transfer.walk, strides);
  const std::int64_t run = simplify(loops, size);
  if (!loops.empty() || !transfer.steps.empty()) return false;
  const std::int64_t start = dot(transfer.walk.origin, strides);
  reader.expect(start, run);
  reader.read(start, MutableBytes(transfer.buffer + transfer.walk.to, run));
  return true;
}

// Returns the window size with which `walk` writes whole cache lines, when `hull` is read from the front to
// the back. It is large if the walk's output runs along one of the chunk's outer axes.
std::int64_t window_wanted(const Walk& walk, const Box& hull, std::int64_t element_size) {
  constexpr std::int64_t kRunBytes = 256;
  if (walk.loops.empty()) return kWindowBytes;
  const Walk::Loop& fastest = *std::ranges::min_element(walk.loops, {}, &Walk::Loop::to);
  const std::int64_t turns = std::min(fastest.count, ceil_div(kRunBytes, fastest.to));
  const std::int64_t rows = std::min(turns * fastest.step, hull.shape[fastest.axis]);
  return std::max(kWindowBytes, rows * strides_of(hull.shape, element_size)[fastest.axis]);
}

}  // namespace

void gather(std::span<Transfer> transfers, ChunkReader& reader, MutableBytes window) {
  const Source& source = *transfers.front().source;
  const std::int64_t size = size_of(source.dtype());
  const Shape strides = strides_of(source.grid().cell, size);
  if (transfers.size() > 1 || !read_in_place(transfers.front(), reader, strides, size)) {
    const Box hull = box_to_read(transfers, strides);
    const std::int64_t bytes =
        std::min(window_wanted(transfers.front().walk, hull, size), std::ssize(window));
    const Grid slabs{hull.shape, slab_shape(hull.shape, bytes / size)};
    HullReader runs(reader, hull, strides, size);
    for (std::int64_t number = 0, count = slabs.size(); number < count; ++number) {
      Box slab = slabs.box(number);
      std::ranges::transform(slab.origin, hull.origin, slab.origin.begin(), std::plus<>());
      read_runs(runs, slab, strides, size, window.data());
      for (Transfer& transfer : transfers) deliver(transfer, slab, window.data());
    }
  }
  reader.finish();
}

void locate_transfers(std::span<const Transfer> transfers, std::vector<Extent>& out) {
  const Source& source = *transfers.front().source;
  const std::int64_t chunk = transfers.front().chunk;
  if (source.access() != Source::Access::kRandom) return source.locate(chunk, 0, source.chunk_bytes(), out);
  const std::int64_t size = size_of(source.dtype());
  const Shape strides = strides_of(source.grid().cell, size);
  const Box hull = box_to_read(transfers, strides);
  const Stretches stretches(hull, strides, size);
  for (std::int64_t number = 0, count = stretches.grid.size(); number < count; ++number) {
    const std::int64_t offset = dot(hull.origin, strides) + dot(stretches.grid.box(number).origin, strides);
    source.locate(chunk, offset, stretches.bytes, out);
  }
}

void read_box(const Tensor& tensor, const Box& box, std::byte* out) {
  Transfers transfers;
  lower(tensor, box, box.shape, 0, transfers);
  const auto window = std::make_unique_for_overwrite<std::array<std::byte, kWindowBytes>>();
  for (Transfer& transfer : transfers) {
    transfer.buffer = out;
    with_second_read([&] { gather({&transfer, 1}, *transfer.source->open(transfer.chunk), *window); });
  }
}

std::vector<std::byte> read_tensor(const Tensor& tensor) {
  std::vector<std::byte> bytes(tensor.bytes());
  read_box(tensor, whole(tensor.shape()), bytes.data());
  return bytes;
}

}  // namespace tensorferry
