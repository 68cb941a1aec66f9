#include "recipe/mapping.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/knowledge.h"
#include "core/text.h"
#include "view/computed.h"
#include "view/views.h"

namespace tensorferry {
namespace {

Tensor as(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype || dtype == DType::kFloat64) return tensor;
  return is_wide_float(tensor.dtype()) && is_wide_float(dtype) ? cast(tensor, dtype)
                                                               : cast_exactly(tensor, dtype);
}

bool can_have(const Mapping& mapping, DType dtype) {
  return is_wide_float(dtype) ||
         (mapping.rule->integers && (dtype == DType::kInt32 || dtype == DType::kInt64));
}

const Tensor& weight(const Mapping& mapping, const Tensors& tensors, const std::string& name) {
  const Tensor& tensor = tensors.at(name);
  if (can_have(mapping, tensor.dtype())) return tensor;
  throw advise(invalid("{} is {}, and a weight must be a float of 16 bits or more", printable(name),
                       format_type(tensor.dtype(), tensor.shape())),
               "the checkpoint is quantized in a way that its config does not state",
               "use the unquantized model");
}

// Tensors that are joined or stacked need one dtype, and so do the layers of a rule. If they differ, float32
// can represent them all.
class Census {
 public:
  void count(const Mapping& mapping, const Tensor& tensor) {
    dtypes_[mapping.rule].insert(tensor.dtype());
    if (!mapping.folds() && !mapping.rule->dtype) values_[tensor.dtype()] += volume(tensor.shape());
  }
  [[nodiscard]] const std::set<DType>& dtypes(const Mapping& mapping) const {
    return dtypes_.at(mapping.rule);
  }
  [[nodiscard]] DType shared(const Mapping& mapping) const {
    return dtypes(mapping).size() == 1 ? *dtypes(mapping).begin() : DType::kFloat32;
  }
  [[nodiscard]] DType commonest() const {
    const auto most = std::ranges::max_element(values_, {}, [](const auto& entry) { return entry.second; });
    return most == values_.end() ? DType::kFloat32 : most->first;
  }

 private:
  std::map<const Rule*, std::set<DType>> dtypes_;
  std::map<DType, double> values_;
};

DType dtype_on_return(const Mapping& mapping, DType stored, DType commonest) {
  if (mapping.rule->integers) return *mapping.rule->integers;
  if (!mapping.gain.empty()) return DType::kFloat32;  // The products need more bits than their factors.
  const bool was_upcast = mapping.folds() && !mapping.rule->dtype && stored == DType::kFloat32;
  return was_upcast && commonest != DType::kFloat64 ? commonest : stored;
}

// Returns whether the weights of `mapping`, which are `own` in a model of `commonest`, keep that dtype.
bool stays_float32(const Mapping& mapping, DType own, DType commonest) {
  return own == DType::kFloat32 && size_of(commonest) == 2 &&
         is_known("float32_weights", mapping.hf_name(0, 0));
}

Shape gain_shape(const Mapping& mapping) { return {mapping.maxtext_shape(0)[0]}; }

void for_each_hf_name(const Mapping& mapping, const auto& action) {
  for (std::size_t part = 0; part < mapping.hf.size(); ++part) {
    for (std::int64_t i = 0; i < mapping.members(); ++i) action(mapping.hf_name(part, i));
  }
}

std::vector<Tensor> forward(const Mapping& mapping, const Tensors& source, DType shared,
                            std::optional<DType> dtype) {
  std::vector<Tensor> parts;
  for (std::size_t part = 0; part < mapping.hf.size(); ++part) {
    std::vector<Tensor> members;
    for (std::int64_t i = 0; i < mapping.members(); ++i)
      members.push_back(as(source.at(mapping.hf_name(part, i)), shared));
    parts.push_back(mapping.stacked > 0 ? stack(members, 0) : members[0]);
  }
  parts = rearrange(parts, mapping.rule->axes.hf, mapping.rule->axes.maxtext, mapping.sizes);
  for (Tensor& tensor : parts) {
    if (mapping.scale != 1) tensor = multiply(tensor, mapping.scale);
    if (mapping.offset != 0) tensor = add(tensor, mapping.offset);
    tensor = as(tensor, mapping.rule->dtype.value_or(dtype.value_or(tensor.dtype())));
    if (mapping.padded > 0) tensor = resized(tensor, 0, mapping.padded);
  }
  return parts;
}

std::vector<Tensor> backward(const Mapping& mapping, const Tensors& source, DType shared) {
  const Axes& axes = mapping.rule->axes;
  std::vector<Tensor> parts;
  for (std::size_t part = 0; part < mapping.maxtext.size(); ++part) {
    Tensor tensor = as(source.at(mapping.maxtext[part]), shared);
    if (!mapping.gain.empty()) tensor = multiply_rows(tensor, weight(mapping, source, mapping.gain));
    if (mapping.padded > 0) tensor = resized(tensor, 0, shape_of(axes.maxtext[part], mapping.sizes)[0]);
    if (mapping.offset != 0) tensor = add(tensor, -mapping.offset);
    if (mapping.scale != 1) tensor = divide(tensor, mapping.scale);
    parts.push_back(tensor);
  }
  return rearrange(parts, axes.maxtext, axes.hf, mapping.sizes);
}

}  // namespace

Tensor resized(const Tensor& tensor, int axis, std::int64_t size, std::int64_t before) {
  const std::int64_t after = size - before - tensor.shape()[axis];
  if (before == 0 && after <= 0) return slice(tensor, axis, 0, size);
  const auto padding = [&](std::int64_t length) {
    Shape shape = tensor.shape();
    shape[axis] = length;
    return zeros(tensor.dtype(), shape);
  };
  return concat({{padding(before), tensor, padding(after)}}, axis);
}

std::string Mapping::hf_name(std::size_t part, std::int64_t member) const {
  return stacked > 0 ? hf[part].head + std::to_string(member) + hf[part].tail : hf[part].head;
}

Shape Mapping::hf_shape(std::size_t part) const {
  Shape shape = shape_of(rule->axes.hf[part], sizes);
  if (stacked == 0) return shape;
  if (shape[0] != stacked) {
    throw invalid("{}: the first axis has the size {}, but it stands for the {} of {{{}}}", rule->where,
                  shape[0], counted(stacked, "value"), rule->stacks);
  }
  shape.erase(shape.begin());
  return shape;
}

Shape Mapping::maxtext_shape(std::size_t part) const {
  Shape shape = shape_of(rule->axes.maxtext[part], sizes);
  if (padded > 0 && padded < shape[0] && !rule->cuts)
    throw invalid("{}: `pad` is {}, less than the first axis of {}", rule->where, padded, shape[0]);
  if (padded > 0) shape[0] = padded;
  checked_bytes(DType::kFloat64, shape);
  return shape;
}

Tree expected_hf(std::span<const Mapping> mappings, DType dtype) {
  Tree tree;
  for (const Mapping& mapping : mappings) {
    for (std::size_t part = 0; part < mapping.hf.size(); ++part) {
      const Tensor tensor =
          zeros(mapping.rule->integers.value_or(mapping.rule->dtype.value_or(dtype)), mapping.hf_shape(part));
      for (std::int64_t i = 0; i < mapping.members(); ++i)
        tree.push_back({{{mapping.hf_name(part, i)}}, tensor});
    }
  }
  return tree;
}

Tree expected_maxtext(std::span<const Mapping> mappings, DType dtype) {
  Tree tree;
  for (const Mapping& mapping : mappings) {
    for (std::size_t part = 0; part < mapping.maxtext.size(); ++part) {
      tree.push_back({parse_path(mapping.maxtext[part]),
                      zeros(mapping.rule->dtype.value_or(dtype), mapping.maxtext_shape(part))});
    }
    if (!mapping.gain.empty()) tree.push_back({parse_path(mapping.gain), zeros(dtype, gain_shape(mapping))});
  }
  return tree;
}

std::vector<Mapping> mappings_within(std::vector<Mapping> mappings, const Tensors& tensors) {
  std::erase_if(mappings, [&](const Mapping& mapping) {
    return std::ranges::any_of(expected_hf({&mapping, 1}, DType::kFloat32), [&](const Leaf& expected) {
      const auto found = tensors.find(expected.path[0].text);
      return found == tensors.end() || found->second.shape() != expected.tensor.shape() ||
             !can_have(mapping, found->second.dtype());
    });
  });
  return mappings;
}

Mapped to_maxtext(std::span<const Mapping> mappings, const Tensors& source, std::optional<DType> dtype) {
  Census before;
  for (const Mapping& mapping : mappings)
    for_each_hf_name(mapping,
                     [&](const std::string& name) { before.count(mapping, weight(mapping, source, name)); });
  Mapped result{.source_dtype = before.commonest()};
  Census after;
  for (const Mapping& mapping : mappings) {
    const DType shared = before.shared(mapping);
    const bool stays = dtype && stays_float32(mapping, shared, result.source_dtype);
    const std::vector<Tensor> parts = forward(mapping, source, shared, stays ? std::nullopt : dtype);
    for (std::size_t part = 0; part < parts.size(); ++part) {
      after.count(mapping, parts[part]);
      result.tree.push_back({parse_path(mapping.maxtext[part]), parts[part]});
    }
    if (mapping.gain.empty()) continue;
    const Tensor ones = add(zeros(DType::kFloat32, gain_shape(mapping)), 1);
    result.tree.push_back({parse_path(mapping.gain), as(ones, dtype.value_or(result.source_dtype))});
  }
  if (dtype) return result;
  for (const Mapping& mapping : mappings) {
    const DType usual = dtype_on_return(mapping, after.shared(mapping), after.commonest());
    if (before.dtypes(mapping) == std::set{usual}) continue;
    for_each_hf_name(mapping, [&](const std::string& name) {
      if (const DType original = source.at(name).dtype(); original != usual)
        result.odd_dtypes[name] = original;
    });
  }
  return result;
}

Mapped to_hf(std::span<const Mapping> mappings, const Tensors& source, std::optional<DType> dtype,
             const std::map<std::string, DType>& odd_dtypes) {
  Census census;
  for (const Mapping& mapping : mappings) {
    for (const std::string& path : mapping.maxtext) census.count(mapping, weight(mapping, source, path));
  }
  Mapped result{.source_dtype = census.commonest()};
  for (const Mapping& mapping : mappings) {
    const DType shared = census.shared(mapping);
    const DType usual = dtype_on_return(mapping, shared, result.source_dtype);
    const std::vector<Tensor> parts = backward(mapping, source, shared);
    for (std::size_t part = 0; part < parts.size(); ++part) {
      for (std::int64_t i = 0; i < mapping.members(); ++i) {
        std::string name = mapping.hf_name(part, i);
        const auto odd = odd_dtypes.find(name);
        DType wanted = odd != odd_dtypes.end() && can_have(mapping, odd->second) ? odd->second : usual;
        if (dtype && !mapping.rule->dtype && !stays_float32(mapping, wanted, result.source_dtype))
          wanted = *dtype;
        const Tensor tensor = mapping.stacked > 0 ? take(parts[part], 0, i) : parts[part];
        result.tree.push_back({{{std::move(name)}}, as(tensor, wanted)});
      }
    }
  }
  return result;
}

}  // namespace tensorferry
