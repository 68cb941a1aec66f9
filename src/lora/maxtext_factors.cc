#include "lora/maxtext_factors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/text.h"
#include "format/peft/reader.h"
#include "maxtext/address.h"
#include "view/views.h"

namespace tensorferry::lora {
namespace {

constexpr std::string_view kFirst = "_lora_a";
constexpr std::string_view kSecond = "_lora_b";

template <class Words>
std::string any_of(const Words& words) {
  return fmt::format(fmt::runtime(words.size() == 1 ? "{}" : "({})"), fmt::join(words, "|"));
}

}  // namespace

std::string kind_of(const Path& path) {
  const std::optional<Address> address = address_of(path);
  return join(address ? readdress(path, *address, {}) : path);
}

FactorMap pair_factors(const Tree& flat, double alpha) {
  FactorMap pairs;
  for (const Leaf& leaf : flat) {
    const std::string name = join(leaf.path);
    const Tensor& tensor = leaf.tensor;
    if (find_factor_key(leaf.path) != leaf.path.end() - 1 || !leaf.path.back().text.starts_with("kernel_") ||
        tensor.rank() != 2 || tensor.bytes() == 0 || !is_wide_float(tensor.dtype())) {
      throw invalid(
          "{} is {}, and only the LoRA factors of plain kernels are known, not those of experts or "
          "convolutions",
          printable(name), format_type(tensor.dtype(), tensor.shape()));
    }
    Factors& pair = pairs[name.substr(0, name.size() - kFirst.size())];
    (name.ends_with(kFirst) ? pair.rows : pair.columns) =
        name.ends_with(kFirst) ? tensor : transpose(tensor, {{1, 0}});
  }
  for (auto& [name, pair] : pairs) {
    if (!pair.rows || !pair.columns)
      throw mismatch("{}{} is missing, the other of two LoRA factors", printable(name),
                     pair.rows ? kSecond : kFirst);
    const std::int64_t rank = pairs.begin()->second.rank();
    if (pair.rank() != rank || pair.columns.shape()[1] != rank) {
      throw mismatch("the LoRA factors of {} have the ranks {} and {}, and the adapter's is {}",
                     printable(name), pair.rank(), pair.columns.shape()[1], rank);
    }
    pair.scale = alpha / static_cast<double>(rank);
  }
  return pairs;
}

Tree factor_leaves(const FactorMap& factors) {
  Tree tree;
  for (const auto& [name, pair] : factors) {
    tree.push_back({parse_path(name + std::string(kFirst)), pair.rows});
    tree.push_back({parse_path(name + std::string(kSecond)), transpose(pair.columns, {{1, 0}})});
  }
  return tree;
}

int input_axes(const std::string& name, const Shape& kernel, const Factors& factors) {
  const int first = factors.rows.rank() - 2;
  const std::int64_t inputs = factors.rows.shape()[first];
  const std::int64_t outputs = factors.columns.shape()[first];
  for (int axes = first + 1;
       axes < std::ssize(kernel) && (first == 0 || kernel[0] == factors.rows.shape()[0]); ++axes) {
    if (volume({kernel.begin() + first, kernel.begin() + axes}) == inputs &&
        volume({kernel.begin() + axes, kernel.end()}) == outputs)
      return axes - first;
  }
  throw of_another_model("the LoRA factors of {} are of a change of [{}, {}], but the model's is {}",
                         printable(name), inputs, outputs, format_shape(kernel));
}

Tree wrap_factors(Tree factors) {
  for (Leaf& leaf : factors) {
    leaf.path.erase(leaf.path.begin());
    leaf.path.push_back({"value"});
  }
  return factors;
}

std::string module_path(const Tree& tree, std::int64_t layers) {
  // Maps each module within a layer to the path prefixes of its layers, and each prefix to its layer numbers.
  std::map<std::string, std::map<std::string, std::set<std::int64_t>>> modules;
  const LayerKeys keys = LayerKeys::of(tree);
  for (const Leaf& leaf : tree) {
    const std::optional<Address> address = keys.address_of(leaf.path);
    const auto decoder = address ? leaf.path.begin() + static_cast<std::ptrdiff_t>(address->root)
                                 : std::ranges::find(leaf.path, kDecoder, &Key::text);
    const auto factor = find_factor_key(leaf.path);
    if (factor == leaf.path.end() || decoder >= factor) continue;
    const auto module = address ? leaf.path.begin() + static_cast<std::ptrdiff_t>(address->end) : decoder + 1;
    const std::string place = join({decoder, module});
    const std::size_t digits = place.find_last_not_of("0123456789") + 1;
    auto& numbers = modules[join({module, factor})][place.substr(0, digits)];
    if (const auto number = parse_index(place.substr(digits))) numbers.insert(*number);
  }
  std::map<std::string, std::vector<std::string>> by_place;
  for (const auto& [module, places] : modules) {
    std::vector<std::string> patterns;
    patterns.reserve(places.size());
    for (const auto& [stem, numbers] : places)
      patterns.push_back(stem + (numbers.empty()                 ? ""
                                 : std::ssize(numbers) == layers ? "[0-9]+"
                                                                 : any_of(numbers)));
    by_place[any_of(patterns)].push_back(module);
  }
  const auto choices =
      mapped(by_place, [](const auto& each) { return each.first + "/" + any_of(each.second); });
  return fmt::to_string(fmt::join(choices, "|"));
}

}  // namespace tensorferry::lora
