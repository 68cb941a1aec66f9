// A sink is where tensor data goes. It cuts its output into numbered units, which depend on neither the
// threads nor the memory budget. The engine fills each unit's buffer and hands it over, in any order.
#pragma once
#include <functional>
#include <vector>

#include "core/tensor.h"

namespace tensorferry {

// No unit's buffer is larger, so any budget can hold one.
inline constexpr std::int64_t kMaxUnitBytes = 20 * kMiB;

// A box of a tensor. It goes at `offset` of a unit's buffer, as the leading corner of an array of shape
// `layout`.
struct Segment {
  std::size_t tensor;  // an index into Sink::tensors()
  Box box;
  Shape layout;
  std::int64_t offset;
};

struct Unit {
  std::vector<Segment> segments;
  std::int64_t bytes = 0;  // the size of the buffer, which is page-aligned; padding around a box is zeroed
  std::byte* memory =
      nullptr;  // the sink's own buffer, which is outside the budget and need not be page-aligned
};

class Sink {
 public:
  virtual ~Sink() = default;

  [[nodiscard]] virtual const std::vector<Tensor>& tensors() const = 0;
  [[nodiscard]] virtual std::int64_t unit_count() const = 0;
  [[nodiscard]] virtual Unit unit(std::int64_t number) const = 0;

  // Returns how many threads call write(). Zero means that write() never waits for a device, and the
  // computing threads call it.
  [[nodiscard]] virtual int writers() const { return 0; }
  // Returns whether write() waits for a network. Then the number of writes in flight follows the link.
  [[nodiscard]] virtual bool is_remote() const { return false; }
  // Returns whether write() must get the units one by one, in their order. That requires one writer.
  [[nodiscard]] virtual bool is_ordered() const { return false; }

  struct MemoryNeed {
    std::int64_t least = 0;
    std::int64_t most = 0;
  };

  // Returns the share of the budget that the sink needs for itself, if its units' buffers add up to `bytes`.
  [[nodiscard]] virtual MemoryNeed own_memory(std::int64_t /*bytes*/) const { return {}; }
  // Calls `run_units`, in which the engine writes `payload` bytes of tensor data. The sink has `memory` until
  // it returns, and by then has passed on all that it held back.
  virtual void with_memory(MutableBytes /*memory*/, std::int64_t /*payload*/,
                           const std::function<void()>& run_units) {
    run_units();
  }

  // Encodes a filled buffer, on any of the computing threads. Returns the part of it that write() gets.
  virtual Bytes encode(std::int64_t /*number*/, MutableBytes buffer) { return buffer; }
  // Writes an encoded unit, and may wait for a store. Encoding and writing a unit again is harmless.
  virtual void write(std::int64_t /*number*/, Bytes /*encoded*/) {}
};

// Returns the bytes of tensor data in `unit`.
[[nodiscard]] inline std::int64_t payload_of(const Sink& sink, const Unit& unit) {
  std::int64_t bytes = 0;
  for (const Segment& segment : unit.segments)
    bytes += volume(segment.box.shape) * size_of(sink.tensors()[segment.tensor].dtype());
  return bytes;
}

}  // namespace tensorferry
