#include "lora/arrays.h"

#include "core/error.h"
#include "core/text.h"
#include "lora/maxtext_factors.h"
#include "recipe/library_matrix.h"
#include "view/lower.h"
#include "view/views.h"

namespace tensorferry::lora {
namespace {

using Axis = Merge::Axis;

// Returns the factors for each matrix of a stack, or for the single matrix.
std::vector<Factors> members_of(const Factors& factors) {
  if (factors.rows.rank() == 2) return {factors};
  std::vector<Factors> members;
  members.reserve(factors.rows.shape()[0]);
  for (std::int64_t i = 0; i < factors.rows.shape()[0]; ++i)
    members.push_back({take(factors.rows, 0, i), take(factors.columns, 0, i), factors.scale});
  return members;
}

// `input` are the kernel's input axes in the stored array. In MaxText, the last of them has the size `tiled`.
void quantize(Merge& merge, const Change& change, std::span<const std::size_t> input, std::int64_t tiled,
              float fold) {
  if (!change.quantization) return;
  const Shape& shape = source_of(change.weight).grid().shape;
  const std::int64_t tile = change.quantization->tile;
  if (tile > 0 && tiled % tile != 0) {
    throw advise(
        invalid("tiles of {} do not divide the {} inputs of {}", tile, tiled, printable(change.name)), "",
        "give --quantize the lora.lora_tile_size of the run");
  }
  merge.quantizer = {change.quantization->type, change.kernel_dtype, fold};
  for (const std::int64_t size : shape) merge.groupings.push_back({1, size});
  for (const std::size_t axis : input) merge.groupings[axis].tile = shape[axis];
  if (tile > 0) merge.groupings[input.back()] = {tile, tiled};
}

// Returns a Merge that has no members yet.
Merge merge_for(const Change& change, const Place& place, int inputs) {
  Merge merge{.dtype = change.dtype};
  merge.axes.assign(change.factors.rows.rank() - 2, Axis::kMember);
  merge.axes.insert(merge.axes.end(), inputs, Axis::kRow);
  merge.axes.resize(change.weight.rank(), Axis::kColumn);
  merge.axes.insert(merge.axes.begin() + place.axis, place.layers.size(), Axis::kMember);
  std::vector<std::size_t> input;
  for (std::size_t axis = 0; axis < merge.axes.size(); ++axis) {
    if (merge.axes[axis] == Axis::kRow) input.push_back(axis);
  }
  quantize(merge, change, input, source_of(change.weight).grid().shape[input.back()], 1);
  return merge;
}

// Returns a Merge that has no members yet. The last axis of a Merge counts columns, so the rows are the
// inputs unless those come last.
Merge merge_for(const Change& change, const LibraryMatrix& matrix, const Shape& stored) {
  using Role = LibraryMatrix::Role;
  Merge merge{.dtype = change.dtype};
  merge.axes.assign(stored.size() - matrix.roles().size(), Axis::kMember);
  std::vector<std::size_t> input;
  for (const Role role : matrix.roles()) {
    if (role == Role::kInput) input.push_back(merge.axes.size());
    merge.axes.push_back(role == Role::kPart             ? Axis::kMember
                         : role == matrix.roles().back() ? Axis::kColumn
                                                         : Axis::kRow);
  }
  quantize(merge, change, input, stored[input.back()], 1);
  return merge;
}

std::map<const Source*, Tensor> merged_arrays(std::map<const Source*, std::pair<Tensor, Merge>>&& merges) {
  std::map<const Source*, Tensor> arrays;
  for (auto& [array, merge] : merges) arrays[array] = merged(merge.first, std::move(merge.second));
  return arrays;
}

}  // namespace

Place place_of(const Tensor& kernel) {
  const Shape& shape = source_of(kernel).grid().shape;
  const bool layers_lead =
      kernel.shape()[0] == 1 ? shape[0] != 1 : stored_distances(kernel)[0] != strides_of(shape)[0];
  const int axis = layers_lead ? 0 : 1;
  const auto layer_axes = [&](const Shape& all) {
    return Shape(all.begin() + axis, all.end() - kernel.rank() + axis);
  };
  return {axis, layer_axes(shape), dot(layer_axes(stored_origin(kernel)), strides_of(layer_axes(shape)))};
}

Tensor merged_matrix(const Change& change, const Mapping* rule) {
  const Tensor& weight = change.weight;
  // Dequantized MXFP4 experts are a transposed view of their stored array.
  const Shape distances = stored_distances(weight);
  const bool is_turned = weight.rank() == 3 && distances[1] == 1 && distances[2] > 1;
  Merge merge{{Axis::kRow, Axis::kColumn},
              members_of(is_turned ? change.factors.transposed() : change.factors),
              change.dtype};
  if (weight.rank() == 3) merge.axes.insert(merge.axes.begin(), Axis::kMember);
  if (change.quantization) {
    const KernelForm form =
        rule != nullptr ? kernel_form(*rule) : KernelForm{.tiled_size = weight.shape().back()};
    const std::size_t input = weight.rank() - (form.input_is_last != is_turned ? 1 : 2);
    quantize(merge, change, {&input, 1}, form.tiled_size,
             rule != nullptr && change.is_folded ? rule->scale : 1);
  }
  const Tensor result = merged(weight, std::move(merge));
  return is_turned ? transpose(result, {{0, 2, 1}}) : result;
}

std::map<const Source*, Tensor> merged_kernels(std::span<const Change> changes) {
  std::map<const Source*, std::pair<Tensor, Merge>> merges;
  for (const Change& change : changes) {
    const int inputs = input_axes(change.name, change.weight.shape(), change.factors);
    const Place place = place_of(change.weight);
    auto& [weight, merge] = merges[&source_of(change.weight)];
    if (!weight) merge = merge_for(change, place, inputs);
    weight = change.weight;
    const std::vector<Factors> experts = members_of(change.factors);
    const std::int64_t layers = volume(place.layers);
    merge.members.resize(experts.size() * layers);
    for (std::int64_t i = 0; i < std::ssize(experts); ++i)
      merge.members[place.axis == 0 ? place.layer * std::ssize(experts) + i : i * layers + place.layer] =
          experts[i];
  }
  return merged_arrays(std::move(merges));
}

std::map<const Source*, Tensor> merged_library_arrays(std::span<const LibraryChange> changes) {
  std::map<const Source*, std::pair<Tensor, Merge>> merges;
  for (const auto& [weight, mapping, parts] : changes) {
    const LibraryMatrix matrix(*mapping);
    const Shape& stored = source_of(weight).grid().shape;
    const bool is_layer = std::ssize(stored) > weight.rank();
    const std::size_t first = is_layer ? stored_origin(weight)[0] * parts.size() : 0;
    auto& [array, merge] = merges[&source_of(weight)];
    for (std::size_t part = 0; part < parts.size(); ++part) {
      const std::optional<Change>& change = parts[part];
      if (!change) continue;
      if (!array) {
        Change whole = *change;
        whole.weight = array = weight;
        merge = merge_for(whole, matrix, stored);
        merge.members.resize((is_layer ? stored[0] : 1) * parts.size());
      }
      const Factors factors = matrix.to_library(change->factors, part);
      merge.members[first + part] =
          matrix.roles().back() == LibraryMatrix::Role::kInput ? factors.transposed() : factors;
    }
  }
  return merged_arrays(std::move(merges));
}

}  // namespace tensorferry::lora
