// A lazy tensor: a cheap, immutable handle to an expression over stored arrays. view/ builds expressions.
#pragma once
#include <memory>

#include "core/box.h"
#include "core/dtype.h"
#include "core/source.h"

namespace tensorferry {

class Node;

class Tensor {
 public:
  struct Type {
    DType dtype;
    Shape shape;
  };

  Tensor() = default;
  Tensor(std::shared_ptr<const Node> node, const Type& type) : node_(std::move(node)), type_(&type) {}

  explicit operator bool() const { return node_ != nullptr; }
  [[nodiscard]] DType dtype() const { return type_->dtype; }
  [[nodiscard]] const Shape& shape() const { return type_->shape; }
  [[nodiscard]] int rank() const { return static_cast<int>(shape().size()); }
  [[nodiscard]] std::int64_t bytes() const { return volume(shape()) * size_of(dtype()); }
  [[nodiscard]] const Node& node() const { return *node_; }

 private:
  std::shared_ptr<const Node> node_;
  const Type* type_ = nullptr;  // points into the node
};

}  // namespace tensorferry
