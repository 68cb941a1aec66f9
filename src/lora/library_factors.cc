#include "lora/library_factors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/text.h"
#include "engine/compare.h"
#include "format/peft/reader.h"
#include "recipe/factors.h"
#include "view/views.h"

namespace tensorferry::lora {
namespace {

constexpr std::string_view kSuffixA = "_lora_a";
constexpr std::string_view kSuffixB = "_lora_b";

struct StoredPair {
  Tensor a;
  Tensor b;
};

std::map<std::string, StoredPair> stored_pairs(const Tree& factors) {
  std::map<std::string, StoredPair> pairs;
  for (const Leaf& leaf : factors) {
    const std::string name = join(leaf.path);
    const Tensor& tensor = leaf.tensor;
    if (tensor.rank() < 2 || tensor.bytes() == 0 || !is_wide_float(tensor.dtype()))
      throw mismatch("{} is {}, which is no LoRA factor", printable(name),
                     format_type(tensor.dtype(), tensor.shape()));
    StoredPair& pair = pairs[name.substr(0, name.size() - kSuffixA.size())];
    (name.ends_with(kSuffixA) ? pair.a : pair.b) = tensor;
  }
  for (const auto& [name, pair] : pairs) {
    if (!pair.a || !pair.b)
      throw mismatch("{}{} is missing, the other of two LoRA factors", printable(name),
                     pair.a ? kSuffixB : kSuffixA);
    const std::int64_t rank = pair.a.shape().back();
    if (pair.b.shape()[0] != rank)
      throw mismatch("the LoRA factors of {} have the ranks {} and {}", printable(name), rank,
                     pair.b.shape()[0]);
    const auto& [first_name, first] = *pairs.begin();
    if (first.a.shape().back() != rank) {
      throw invalid(
          "{} has LoRA factors of the rank {} and {} of the rank {}, so they come from several rules, "
          "whose alphas are not known",
          printable(first_name), first.a.shape().back(), printable(name), rank);
    }
  }
  return pairs;
}

// qwix flattens the axes of a factor that it makes for a dot_general.
void require_shapes(const std::string& name, const StoredPair& pair, const LibraryMatrix& matrix) {
  const std::int64_t rank = pair.a.shape().back();
  const Shape a = matrix.a_shape(rank);
  const Shape b = matrix.b_shape(rank);
  if ((pair.a.shape() == a || pair.a.shape() == Shape{volume(a) / rank, rank}) &&
      (pair.b.shape() == b || pair.b.shape() == Shape{rank, volume(b) / rank}))
    return;
  throw of_another_model("the LoRA factors of {} are {} and {}, but the model's would be {} and {}",
                         printable(name), format_shape(pair.a.shape()), format_shape(pair.b.shape()),
                         format_shape(a), format_shape(b));
}

Tensor joined_in_one_dtype(std::vector<Tensor> tensors, int axis) {
  if (std::ranges::adjacent_find(tensors, std::not_equal_to<>(), &Tensor::dtype) != tensors.end()) {
    for (Tensor& tensor : tensors) tensor = cast(tensor, DType::kFloat32);
  }
  return concat(tensors, axis);
}

// Returns one pair for all parts of a weight, with their columns end to end. A part may have no factors.
Factors joined_parts(const std::vector<Factors>& parts, const Resources& resources) {
  const Factors& first = *std::ranges::find_if(parts, [](const Factors& part) { return bool(part.rows); });
  std::vector<Tensor> inputs;
  std::vector<std::int64_t> starts(parts.size());
  std::int64_t rank = 0;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (!parts[i].rows) continue;
    const bool shares = &parts[i] != &first && parts[i].rank() == first.rank() &&
                        same_weight(parts[i].rows, first.rows, resources);
    if (shares) continue;
    inputs.push_back(parts[i].rows);
    starts[i] = std::exchange(rank, rank + parts[i].rank());
  }
  std::vector<Tensor> outputs;
  outputs.reserve(parts.size());
  for (std::size_t i = 0; i < parts.size(); ++i) {
    outputs.push_back(parts[i].rows ? with_rank(parts[i].columns, rank, starts[i])
                                    : zeros(first.columns.dtype(), {first.columns.shape()[0], rank}));
  }
  return {joined_in_one_dtype(inputs, 1), joined_in_one_dtype(outputs, 0), first.scale};
}

// A rule all of whose weights are adapted gets one pattern, for any number in its path.
std::string adapted_modules(std::span<const Mapping> mappings, const std::set<const Mapping*>& adapted) {
  std::set<const Rule*> partly;
  for (const Mapping& mapping : mappings) {
    if (!adapted.contains(&mapping)) partly.insert(mapping.rule);
  }
  std::set<std::string> patterns;
  for (const Mapping* mapping : adapted) {
    std::vector<std::string> keys = split(mapping->maxtext[0], '/');
    keys.pop_back();
    for (std::string& key : keys) {
      if (parse_index(key) && !partly.contains(mapping->rule)) key = "[0-9]+";
    }
    patterns.insert(fmt::to_string(fmt::join(keys, "/")));
  }
  return fmt::to_string(fmt::join(patterns, "|"));
}

}  // namespace

void require_library_pairs(const Tree& factors) { std::ignore = stored_pairs(factors); }

FactorMap factors_from_library(const Tree& factors, std::span<const Mapping> mappings, double alpha) {
  std::map<std::string, const Mapping*> by_path;
  for (const Mapping& mapping : mappings) {
    for (const std::string& path : mapping.maxtext) by_path[path] = &mapping;
  }
  FactorMap result;
  for (const auto& [name, pair] : stored_pairs(factors)) {
    if (!by_path.contains(name))
      throw of_another_model("the model has no {}, which has LoRA factors", printable(name));
    const Mapping& mapping = *by_path.at(name);
    // Such factors change the logits of a tied model and not its lookups, which no weight can express.
    if (plain_name(mapping.hf_name(0, 0)) == kEmbedding)
      throw invalid("it adapts the embedding {}, which is not supported", printable(name));
    const LibraryMatrix matrix(mapping);
    require_shapes(name, pair, matrix);
    const std::int64_t rank = pair.a.shape().back();
    const std::int64_t parts = std::ssize(mapping.hf);
    const Tensor inputs = reshape(pair.a, {volume(pair.a.shape()) / rank, rank});
    const Tensor outputs = reshape(pair.b, {rank, parts, volume(pair.b.shape()) / rank / parts});
    for (std::int64_t part = 0; part < parts; ++part) {
      result[mapping.hf_name(part, 0)] = matrix.to_hf(
          {inputs, transpose(take(outputs, 1, part), {{1, 0}}), alpha / static_cast<double>(rank)}, part);
    }
  }
  return result;
}

LibraryAdapter factors_for_library(const FactorMap& factors, std::span<const Mapping> mappings, double scale,
                                   const Resources& resources) {
  LibraryAdapter adapter;
  std::vector<std::pair<const Mapping*, Factors>> pairs;
  std::set<const Mapping*> adapted;
  for (const Mapping& mapping : mappings) {
    std::vector<Factors> parts(mapping.hf.size());
    for (std::size_t part = 0; part < parts.size(); ++part) {
      const auto found = factors.find(mapping.hf_name(part, 0));
      if (found == factors.end()) continue;
      parts[part] = with_scale(LibraryMatrix(mapping).to_library(found->second, part), scale);
      adapted.insert(&mapping);
    }
    if (!adapted.contains(&mapping)) continue;
    adapter.rank =
        std::max(adapter.rank, pairs.emplace_back(&mapping, joined_parts(parts, resources)).second.rank());
  }
  for (const auto& [mapping, pair] : pairs) {
    const LibraryMatrix matrix(*mapping);
    const std::string& name = mapping->maxtext[0];
    const Tensor outputs = transpose(with_rank(pair.columns, adapter.rank), {{1, 0}});
    adapter.factors.push_back({parse_path(name + std::string(kSuffixA)),
                               reshape(with_rank(pair.rows, adapter.rank), matrix.a_shape(adapter.rank))});
    adapter.factors.push_back(
        {parse_path(name + std::string(kSuffixB)), reshape(outputs, matrix.b_shape(adapter.rank))});
  }
  adapter.module_path = adapted_modules(mappings, adapted);
  return adapter;
}

}  // namespace tensorferry::lora
