#include "view/views.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/memory_source.h"
#include "view/lower.h"

namespace tensorferry {
namespace {

template <class Kind, class... Args>
Tensor make(Args&&... args) {
  const auto node = std::make_shared<const Kind>(std::forward<Args>(args)...);
  return {node, node->type()};
}

class Stored final : public Node {
 public:
  explicit Stored(std::shared_ptr<const Source> source)
      : Node(source->dtype(), source->grid().shape), source_(std::move(source)) {}

  void lower(Walk walk, const Steps& then, Transfers& out) const override { cut(walk, 0, 0, then, out); }
  void collect(std::vector<const Source*>& out) const override { out.push_back(source_.get()); }

 private:
  // Cuts `walk` at the chunk borders of `axis` and of the axes after it.
  void cut(Walk& walk, std::int64_t axis, std::int64_t chunk, const Steps& then, Transfers& out) const {
    const Grid& grid = source_->grid();
    if (axis == std::ssize(grid.shape)) {
      out.push_back({source_.get(), chunk, std::move(walk), then});
      return;
    }
    const std::int64_t cell = grid.cell[axis];
    const std::int64_t first = walk.origin[axis] / cell;
    const std::int64_t last = walk.last(axis) / cell;
    chunk *= ceil_div(grid.shape[axis], cell);
    if (first == last) {
      walk.origin[axis] %= cell;
      return cut(walk, axis + 1, chunk + first, then, out);
    }
    for (std::int64_t index = first; index <= last; ++index) {
      Walks parts;
      clip(walk, axis, index * cell, (index + 1) * cell, parts);
      for (Walk& part : parts) cut(part, axis + 1, chunk + index, then, out);
    }
  }

  std::shared_ptr<const Source> source_;
};

class Unary : public Node {
 public:
  Unary(Tensor input, DType dtype, Shape shape) : Node(dtype, std::move(shape)), input_(std::move(input)) {}
  void collect(std::vector<const Source*>& out) const final { input_.node().collect(out); }

 protected:
  [[nodiscard]] const Tensor& input() const { return input_; }

 private:
  Tensor input_;
};

class Reshape final : public Unary {
 public:
  Reshape(const Tensor& tensor, const Shape& shape) : Unary(tensor, tensor.dtype(), shape) {}

  void lower(Walk walk, const Steps& then, Transfers& out) const override {
    for (Walk& part : reshape_walk(std::move(walk), type().shape, input().shape()))
      input().node().lower(std::move(part), then, out);
  }
};

class Transpose final : public Unary {
 public:
  Transpose(const Tensor& tensor, const Shape& shape, std::span<const int> order)
      : Unary(tensor, tensor.dtype(), shape), order_(order.begin(), order.end()) {}

  void lower(Walk walk, const Steps& then, Transfers& out) const override {
    const Shape origin = walk.origin;
    for (std::size_t axis = 0; axis < origin.size(); ++axis) walk.origin[order_[axis]] = origin[axis];
    for (Walk::Loop& loop : walk.loops) loop.axis = order_[loop.axis];
    input().node().lower(std::move(walk), then, out);
  }

 private:
  boost::container::small_vector<std::uint8_t, 8> order_;
};

class Slice final : public Unary {
 public:
  Slice(const Tensor& tensor, const Shape& shape, int axis, std::int64_t start)
      : Unary(tensor, tensor.dtype(), shape), axis_(axis), start_(start) {}

  void lower(Walk walk, const Steps& then, Transfers& out) const override {
    walk.origin[axis_] += start_;
    input().node().lower(std::move(walk), then, out);
  }

 private:
  int axis_;
  std::int64_t start_;
};

class Arithmetic final : public Unary {
 public:
  Arithmetic(const Tensor& tensor, Step step) : Unary(tensor, step.result, tensor.shape()), step_(step) {}

  void lower(Walk walk, const Steps& then, Transfers& out) const override {
    Steps steps = then;
    steps.insert(steps.begin(), step_);
    input().node().lower(std::move(walk), steps, out);
  }

 private:
  Step step_;
};

// A concatenation or a stack. In a stack the parts lack the axis, and each takes one index of it.
class Join final : public Node {
 public:
  Join(std::span<const Tensor> parts, const Shape& shape, int axis, std::vector<std::int64_t> ends)
      : Node(parts.front().dtype(), shape),
        parts_(parts.begin(), parts.end()),
        ends_(std::move(ends)),
        axis_(axis) {}

  void lower(Walk walk, const Steps& then, Transfers& out) const override {
    const std::int64_t last = walk.last(axis_);
    auto i = static_cast<std::size_t>(std::ranges::upper_bound(ends_, walk.origin[axis_]) - ends_.begin());
    for (std::int64_t start = i > 0 ? ends_[i - 1] : 0; start <= last; start = ends_[i++]) {
      Walks pieces;
      clip(walk, axis_, start, ends_[i], pieces);
      for (Walk& piece : pieces) {
        if (parts_[i].shape().size() < type().shape.size()) drop_axis(piece);
        parts_[i].node().lower(std::move(piece), then, out);
      }
    }
  }

  void collect(std::vector<const Source*>& out) const override {
    for (const Tensor& part : parts_) part.node().collect(out);
  }

 private:
  void drop_axis(Walk& walk) const {
    walk.origin.erase(walk.origin.begin() + axis_);
    for (Walk::Loop& loop : walk.loops) loop.axis -= loop.axis > axis_ ? 1 : 0;
  }

  std::vector<Tensor> parts_;
  std::vector<std::int64_t> ends_;
  int axis_;
};

std::string type_of(const Tensor& tensor) { return format_type(tensor.dtype(), tensor.shape()); }

void require_axis(const Tensor& tensor, int axis, int axes) {
  if (axis < 0 || axis >= axes) throw invalid("{} has no axis {}", type_of(tensor), axis);
}

Tensor join_parts(std::span<const Tensor> parts, int axis, bool stacked) {
  if (parts.empty()) throw invalid("there are no tensors to join");
  const Tensor& first = parts.front();
  require_axis(first, axis, first.rank() + (stacked ? 1 : 0));
  Shape shape = first.shape();
  std::vector<std::int64_t> ends;
  ends.reserve(parts.size());
  for (const Tensor& part : parts) {
    if (!stacked && part.rank() == first.rank()) shape[axis] = part.shape()[axis];
    if (part.dtype() != first.dtype() || part.shape() != shape)
      throw invalid("{} and {} cannot be joined on axis {}", type_of(first), type_of(part), axis);
    ends.push_back((ends.empty() ? 0 : ends.back()) + (stacked ? 1 : shape[axis]));
  }
  if (stacked) shape.insert(shape.begin() + axis, 0);
  shape[axis] = ends.back();
  checked_bytes(first.dtype(), shape);
  return make<Join>(parts, shape, axis, std::move(ends));
}

Tensor with_step(const Tensor& tensor, Step step) {
  if (!is_wide_float(tensor.dtype()) || !is_wide_float(step.result) || step.result == DType::kFloat64)
    throw invalid("{} cannot be converted to {}", type_of(tensor), name_of(step.result));
  return make<Arithmetic>(tensor, step);
}

}  // namespace

Tensor stored(std::shared_ptr<const Source> source) { return make<Stored>(std::move(source)); }

Tensor literal(DType dtype, const Shape& shape, Bytes bytes) {
  return stored(memory_source({}, dtype, shape, bytes));
}

Tensor zeros(DType dtype, const Shape& shape) { return literal(dtype, shape, {}); }

Tensor reshape(const Tensor& tensor, const Shape& shape) {
  if (shape == tensor.shape()) return tensor;
  if (checked_bytes(tensor.dtype(), shape) != tensor.bytes())
    throw invalid("{} cannot be reshaped to {}", type_of(tensor), format_shape(shape));
  return make<Reshape>(tensor, shape);
}

Tensor transpose(const Tensor& tensor, std::span<const int> order) {
  Shape shape(tensor.rank());
  std::iota(shape.begin(), shape.end(), 0);
  if (!std::ranges::is_permutation(order, shape))
    throw invalid("a transposition of {} must name each axis once", type_of(tensor));
  if (std::ranges::is_sorted(order)) return tensor;
  std::ranges::transform(order, shape.begin(), [&](int axis) { return tensor.shape()[axis]; });
  return make<Transpose>(tensor, shape, order);
}

Tensor slice(const Tensor& tensor, int axis, std::int64_t start, std::int64_t stop) {
  require_axis(tensor, axis, tensor.rank());
  Shape shape = tensor.shape();
  if (start < 0 || stop < start || stop > shape[axis])
    throw invalid("axis {} of {} has no indices from {} to {}", axis, type_of(tensor), start, stop);
  if (stop - start == shape[axis]) return tensor;
  shape[axis] = stop - start;
  return make<Slice>(tensor, shape, axis, start);
}

Tensor take(const Tensor& tensor, int axis, std::int64_t index) {
  const Tensor thin = slice(tensor, axis, index, index + 1);
  Shape shape = thin.shape();
  shape.erase(shape.begin() + axis);
  return reshape(thin, shape);
}

Tensor concat(std::span<const Tensor> parts, int axis) { return join_parts(parts, axis, false); }

Tensor stack(std::span<const Tensor> parts, int axis) { return join_parts(parts, axis, true); }

Tensor cast(const Tensor& tensor, DType dtype) {
  return tensor.dtype() == dtype ? tensor : with_step(tensor, {Step::Operation::kNone, dtype, 0});
}

Tensor multiply(const Tensor& tensor, float factor) {
  return with_step(tensor, {Step::Operation::kMultiply, DType::kFloat32, factor});
}

Tensor divide(const Tensor& tensor, float divisor) {
  return with_step(tensor, {Step::Operation::kDivide, DType::kFloat32, divisor});
}

Tensor add(const Tensor& tensor, float offset) {
  return with_step(tensor, {Step::Operation::kAdd, DType::kFloat32, offset});
}

}  // namespace tensorferry
