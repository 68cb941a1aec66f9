#include "maxtext/unstack.h"

#include <algorithm>

#include "core/error.h"
#include "view/views.h"

namespace tensorferry {
namespace {

// Returns the sizes of `count` layer axes from `axis` on, or an empty shape if `tensor` has too few. MaxText
// stacks one axis at a time, so for a scalar the outer one comes last.
Shape layer_sizes(const Tensor& tensor, int axis, std::size_t count) {
  Shape rest = tensor.shape();
  Shape sizes;
  while (sizes.size() < count && rest.size() + sizes.size() >= count) {
    const auto size = rest.begin() + std::min<std::ptrdiff_t>(axis, std::ssize(rest) - 1);
    sizes.push_back(*size);
    rest.erase(size);
  }
  return sizes;
}

Coordinates coordinates_in_keys(const Layered& item) {
  Coordinates at;
  for (std::size_t i = 0; i < item.site->numbers.size(); ++i)
    at[item.site->numbers[i]] = item.address.numbers[i];
  return at;
}

// The tensors of one site and segment all hold as many layers.
using StackKey = std::pair<const Site*, std::int64_t>;

StackKey stack_key(const Layered& item) {
  return {item.site, item.site != nullptr ? coordinates_in_keys(item)[Coordinate::kSegment] : 0};
}

// The sizes of each site's layer axes, as most of its parameters have them.
struct Stacks {
  int parameter_axis;
  std::map<StackKey, Shape> sizes;
  bool unanimous = true;
};

Stacks measure_stacks(const std::vector<Layered>& items, int parameter_axis) {
  std::map<StackKey, std::map<Shape, std::pair<int, int>>> votes;  // of parameters, and of the others
  for (const Layered& item : items) {
    if (item.site == nullptr || !item.leaf->tensor) continue;
    const bool is_parameter = item.role == Role::kParameter;
    auto& tally = votes[stack_key(item)][layer_sizes(item.leaf->tensor, is_parameter ? parameter_axis : 0,
                                                     item.site->stacks.size())];
    ++(is_parameter ? tally.first : tally.second);
  }
  Stacks stacks{parameter_axis};
  for (const auto& [site, tallies] : votes) {
    stacks.sizes[site] =
        std::ranges::max_element(tallies, {}, [](const auto& vote) { return vote.second; })->first;
    if (std::ranges::count_if(tallies, [](const auto& vote) { return vote.second.first > 0; }) > 1)
      stacks.unanimous = false;
  }
  return stacks;
}

// Variables are stacked on axis 0. Older MaxText stacks the router bias as a parameter, so its shape decides.
int layer_axis(const Layered& item, const Stacks& stacks) {
  const Tensor& tensor = item.leaf->tensor;
  const Shape& sizes = stacks.sizes.at(stack_key(item));
  const std::size_t count = item.site->stacks.size();
  const int usual = item.role == Role::kParameter ? stacks.parameter_axis : 0;
  const auto fail = [&](const std::string& problem) {
    return mismatch("{} is {}, {}", printable(item.leaf->path), format_type(tensor.dtype(), tensor.shape()),
                    problem);
  };
  if (static_cast<std::size_t>(tensor.rank()) < count || sizes.size() < count)
    throw fail("but the tensors there need an axis for the layers");
  if (std::ranges::any_of(sizes, [](std::int64_t size) { return size < 1 || size > kMaxLayers; }) ||
      volume(sizes) > kMaxLayers) {
    throw fail(fmt::format("but a stack holds 1 to {} layers", kMaxLayers));
  }
  if (layer_sizes(tensor, usual, count) == sizes) return usual;
  if (item.role != Role::kParameter && layer_sizes(tensor, 1, count) == sizes) return 1;
  throw fail(fmt::format("but the tensors beside it hold {} layers on axis {}", format_shape(sizes), usual));
}

// Returns one piece for each layer that `item` holds. A leaf with no tensor is repeated.
std::vector<Piece> unstack(const Layered& item, const Stacks& stacks, int axis) {
  std::vector<Piece> pieces{{&item, item.leaf->tensor, coordinates_in_keys(item)}};
  for (std::size_t level = 0; level < item.site->stacks.size(); ++level) {
    std::vector<Piece> finer;
    for (const Piece& whole : pieces) {
      for (std::int64_t index = 0; index < stacks.sizes.at(stack_key(item)).at(level); ++index) {
        Piece& piece = finer.emplace_back(whole);
        piece.at[item.site->stacks[level]] = index;
        if (whole.tensor) piece.tensor = take(whole.tensor, std::min(axis, whole.tensor.rank() - 1), index);
      }
    }
    pieces = std::move(finer);
  }
  return pieces;
}

}  // namespace

Unstacked unstack_layers(const std::vector<Layered>& items, int usual_axis) {
  Unstacked result;
  Stacks stacks = measure_stacks(items, usual_axis);
  if (const int other = 1 - usual_axis; !stacks.unanimous && measure_stacks(items, other).unanimous) {
    stacks = measure_stacks(items, other);
    result.odd_axis = fmt::format("its layers are stacked on axis {0} (param_scan_axis={0})", other);
  }
  result.axis = stacks.parameter_axis;
  // Tensors go first, because they validate the sizes by which the other leaves are repeated.
  for (const bool has_tensor : {true, false}) {
    for (const Layered& item : items) {
      if (static_cast<bool>(item.leaf->tensor) != has_tensor) continue;
      if (!stacks.sizes.contains(stack_key(item))) {
        result.unplaced.push_back(item.leaf);
        continue;
      }
      const int axis = has_tensor ? layer_axis(item, stacks) : 0;
      if (axis == 1 && item.role != Role::kParameter)
        result.odd_axis = printable(item.leaf->path) + " has its layers on axis 1, as a parameter would";
      std::ranges::move(unstack(item, stacks, axis), std::back_inserter(result.pieces));
      if (std::ssize(result.pieces) > std::ssize(items) + kMaxModelTensors)
        throw invalid("its stacks of layers hold more than {} tensors", kMaxModelTensors);
    }
  }
  return result;
}

}  // namespace tensorferry
