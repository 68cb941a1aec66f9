#include "recipe/library_matrix.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "view/views.h"

namespace tensorferry {

LibraryMatrix::LibraryMatrix(const Mapping& mapping) : mapping_(&mapping) {
  const Axes& axes = mapping.rule->axes;
  const auto unfit = [&] {
    return invalid(
        "{} has LoRA factors, and only those of plain matrices are known, not those of experts or "
        "convolutions",
        printable(mapping.maxtext[0]));
  };
  const auto is_matrix = [](const Pattern& pattern) {
    return pattern.size() == 2 && std::ranges::none_of(pattern, has_sum);
  };
  if (axes.maxtext.size() != 1 || mapping.stacked > 0 || !std::ranges::all_of(axes.hf, is_matrix))
    throw unfit();
  const std::set<std::string> input_names = names_in(hf_axes(0, Role::kInput).front());
  for (const Axis& axis : axes.maxtext[0]) {
    const std::set<std::string> names = names_in(axis);
    if (has_sum(axis)) {
      if (!roles_.empty() || !names.empty()) throw unfit();
      roles_.push_back(Role::kPart);
    } else if (!names.empty() && std::ranges::includes(input_names, names)) {
      roles_.push_back(Role::kInput);
      inputs_.push_back(axis);
    } else {
      roles_.push_back(Role::kOutput);
      outputs_.push_back(axis);
    }
  }
  for (std::size_t part = 0; part < axes.hf.size(); ++part) {
    if (names_in(hf_axes(part, Role::kInput).front()) != names_in({.terms = {inputs_}})) throw unfit();
  }
  if (inputs_.empty() || outputs_.empty()) throw unfit();
}

Shape LibraryMatrix::a_shape(std::int64_t rank) const {
  Shape shape = shape_of(inputs_, mapping_->sizes);
  shape.push_back(rank);
  return shape;
}

Shape LibraryMatrix::b_shape(std::int64_t rank) const {
  Shape shape = shape_of(outputs_, mapping_->sizes);
  if (roles_.front() == Role::kPart) shape.insert(shape.begin(), std::ssize(mapping_->hf));
  shape.insert(shape.begin(), rank);
  return shape;
}

Factors LibraryMatrix::to_library(const Factors& hf, std::size_t part) const {
  const Factors own = mapping_->rule->inputs_first ? hf : hf.transposed();
  return {reordered(own.rows, hf_axes(part, Role::kInput), inputs_),
          reordered(own.columns, hf_axes(part, Role::kOutput), outputs_), own.scale};
}

Factors LibraryMatrix::to_hf(const Factors& library, std::size_t part) const {
  const Factors own{reordered(library.rows, inputs_, hf_axes(part, Role::kInput)),
                    reordered(library.columns, outputs_, hf_axes(part, Role::kOutput)), library.scale};
  return mapping_->rule->inputs_first ? own : own.transposed();
}

Pattern LibraryMatrix::hf_axes(std::size_t part, Role role) const {
  const bool is_first = (role == Role::kInput) == mapping_->rule->inputs_first;
  return {mapping_->rule->axes.hf[part][is_first ? 0 : 1]};
}

Tensor LibraryMatrix::reordered(const Tensor& factor, Pattern from, Pattern to) const {
  constexpr const char* kRankAxis = "#rank";
  AxisSizes sizes = mapping_->sizes;
  sizes[kRankAxis] = factor.shape().back();
  for (Pattern* pattern : {&from, &to}) pattern->push_back({.name = kRankAxis});
  return reshape(rearrange({&factor, 1}, {&from, 1}, {&to, 1}, sizes)[0], factor.shape());
}

}  // namespace tensorferry
