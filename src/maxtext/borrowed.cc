#include "maxtext/borrowed.h"

#include <algorithm>

#include "core/lists.h"
#include "maxtext/address.h"

namespace tensorferry {
namespace {

// Returns where the leaf lies in the flat form, if it is a part of `module` in some layer.
std::optional<Address> address_in(const Leaf& leaf, const Path& module) {
  static const LayerKeys flat;
  std::optional<Address> address = flat.address_of(leaf.path);
  if (!address || address->keys != kFlatKeys || module.empty() ||
      leaf.path.size() < address->end + module.size())
    return std::nullopt;
  const auto inside = leaf.path.begin() + static_cast<std::ptrdiff_t>(address->end);
  return std::equal(module.begin(), module.end(), inside) ? address : std::nullopt;
}

}  // namespace

bool remove_borrowed(Tree& flat, const LayerPlan& plan) {
  if (plan.borrowers.empty()) return false;
  return std::erase_if(flat, [&](const Leaf& leaf) {
           const std::optional<Address> address = address_in(leaf, plan.borrowed);
           return address && plan.borrowers.contains(address->numbers.front());
         }) > 0;
}

void add_borrowed(Tree& flat, const LayerPlan& plan) {
  if (plan.borrowers.empty()) return;
  remove_borrowed(flat, plan);
  Tree copies;
  for (const Leaf& leaf : flat) {
    const std::optional<Address> address = address_in(leaf, plan.borrowed);
    if (!address) continue;
    for (std::int64_t layer = address->numbers.front() + 1; plan.borrowers.contains(layer); ++layer)
      copies.emplace_back(leaf).path[address->begin].text = "layers_" + std::to_string(layer);
  }
  append(flat, std::move(copies));
}

}  // namespace tensorferry
