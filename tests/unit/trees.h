// Small trees written as text, for tests of names and shapes.
#pragma once
#include <initializer_list>
#include <set>
#include <string>
#include <utility>

#include "core/tree.h"
#include "tensorferry/error.h"
#include "view/views.h"

namespace tensorferry {

inline Leaf leaf_at(const std::string& name, const Shape& shape = {2}) {
  return {parse_path(name), zeros(DType::kBfloat16, shape)};
}

inline Tree tree_of(std::initializer_list<std::pair<std::string, Shape>> leaves) {
  Tree tree;
  for (const auto& [name, shape] : leaves) tree.push_back(leaf_at(name, shape));
  return tree;
}

// "decoder/layers/mlp [4, 3]" for each leaf.
using Outline = std::set<std::string>;

inline Outline outline(const Tree& tree) {
  Outline lines;
  for (const Leaf& leaf : tree)
    lines.insert(join(leaf.path) + (leaf.tensor ? " " + format_shape(leaf.tensor.shape()) : ""));
  return lines;
}

// The message of the Error that `action` throws.
std::string error_of(const auto& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "(no error)";
}

}  // namespace tensorferry
