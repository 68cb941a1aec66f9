// Where tensor data goes. A sink cuts its output into numbered units, which depend on neither the threads nor
// the memory budget. The engine fills each unit's buffer and hands it over, in any order.
#pragma once
#include <vector>

#include "core/tensor.h"

namespace tensorferry {

// No unit's buffer is larger, so any budget can hold one.
inline constexpr std::int64_t kMaxUnitBytes = 20 * kMiB;

// A box of a tensor, wanted at `offset` of a unit's buffer as the corner of an array of shape `layout`.
struct Segment {
  std::size_t tensor;  // an index into Sink::tensors()
  Box box;
  Shape layout;
  std::int64_t offset;
};

struct Unit {
  std::vector<Segment> segments;
  std::int64_t bytes = 0;  // of the buffer, which starts on a page; padding around a box is zeroed
  std::byte* memory =
      nullptr;  // a buffer of the sink's own, which is outside the budget and need not start on a page
};

class Sink {
 public:
  virtual ~Sink() = default;

  [[nodiscard]] virtual const std::vector<Tensor>& tensors() const = 0;
  [[nodiscard]] virtual std::int64_t unit_count() const = 0;
  [[nodiscard]] virtual Unit unit(std::int64_t number) const = 0;

  // How many threads call write(). With none, it never waits for a device and the computing threads call it.
  [[nodiscard]] virtual int writers() const { return 0; }
  // Whether write() must get the units one by one, in their order. That needs one writer.
  [[nodiscard]] virtual bool is_ordered() const { return false; }

  // Works on a filled buffer, on any of the computing threads. Returns the part of it that write() gets.
  virtual Bytes encode(std::int64_t /*number*/, MutableBytes buffer) { return buffer; }
  // May wait for a store. Encoding and writing a unit again is harmless.
  virtual void write(std::int64_t /*number*/, Bytes /*encoded*/) {}
};

}  // namespace tensorferry
