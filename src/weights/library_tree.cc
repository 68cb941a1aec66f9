#include "weights/library_tree.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/error.h"
#include "core/model_limits.h"
#include "core/text.h"
#include "maxtext/paths.h"
#include "view/views.h"

namespace tensorferry {
namespace {

constexpr std::size_t kFactorSuffixBytes = std::string_view("_lora_a").size();

bool names_factor(std::string_view name) { return name.ends_with("_lora_a") || name.ends_with("_lora_b"); }

// Replaces the first run of whole keys that is `from`.
void replace_keys(std::string& name, const std::string& from, const std::string& to) {
  for (std::size_t at = name.find(from); at != std::string::npos; at = name.find(from, at + 1)) {
    const std::size_t end = at + from.size();
    if ((at > 0 && name[at - 1] != '/') || (end < name.size() && name[end] != '/')) continue;
    name.replace(at, from.size(), to);
    return;
  }
}

// Replaces the keys `from` before a factor's last letter. Returns whether `name` had them.
bool replace_factor(std::string& name, const std::string& from, const std::string& to) {
  if (!name.ends_with("/" + from + "a") && !name.ends_with("/" + from + "b")) return false;
  name.replace(name.size() - from.size() - 1, from.size(), to);
  return true;
}

struct PlainName {
  std::string text;  // it still has the keys above the model
  bool is_own_factor = false;
};

PlainName plain_name_of(const Path& path, const Library& library) {
  Path keys = unboxed(path);
  for (Key& key : keys) {
    const std::size_t gap = key.text.rfind('_');
    const std::string_view text = key.text;
    if (gap != std::string::npos && std::ranges::count(library.lists, text.substr(0, gap)) > 0 &&
        parse_index(text.substr(gap + 1)))
      key.text[gap] = '/';
  }
  PlainName name{join(keys)};
  for (const auto& [plain, stored] : library.spellings) replace_keys(name.text, stored, plain);
  for (const auto& [plain, stored] : library.own_factors)
    name.is_own_factor = name.is_own_factor || replace_factor(name.text, stored, plain);
  return name;
}

bool fits_mark(std::string_view key, std::string_view mark) {
  if (!mark.ends_with('#')) return fits(key, mark);
  mark.remove_suffix(1);
  return key.starts_with(mark) && parse_index(key.substr(mark.size()));
}

// Returns what `name` has in front of one of the marks, with its last slash.
std::optional<std::string> root_before(const std::string& name, std::span<const std::string> marks) {
  std::vector<std::string> keys;
  for (const std::string& mark : marks) {
    // This spares most names the splitting.
    if (name.find(std::string_view(mark).substr(mark.find_last_of("#*") + 1)) == std::string::npos) continue;
    if (keys.empty())
      keys = split(name.substr(0, name.size() - (names_factor(name) ? kFactorSuffixBytes : 0)), '/');
    const std::vector<std::string> wanted = split(mark, '/');
    const auto found = std::search(keys.begin(), keys.end(), wanted.begin(), wanted.end(), fits_mark);
    if (found == keys.end()) continue;
    std::string root;
    for (auto key = keys.begin(); key != found; ++key) root += *key + "/";
    return root;
  }
  return std::nullopt;
}

// Returns which kind of training state the leaf is, or an empty string if it may be a weight.
std::string_view kind_of_state(const Leaf& leaf) {
  if (!leaf.tensor) return "not a tensor";
  if (is_optimizer_state(leaf.path)) return "optimizer state";
  if (role_of(leaf) == Role::kRandom) return "RNG state";
  if (role_of(leaf) == Role::kQuantization) return "quantization statistics";
  return unboxed(leaf.path) == Path{{"step"}} ? "step counter" : "";
}

bool is_usual_root(const std::string& root, const Library& library) {
  return std::ranges::all_of(split(root, '/'), [&](const std::string& key) {
    return is_among(key, {"", "params", "model", "policy", library.root});
  });
}

std::set<std::string> library_roots(const Tree& tree, const Library& library) {
  std::set<std::string> roots;
  std::set<std::string> adapter_roots;

  bool has_only_factors = true;
  for (const Leaf& leaf : tree) {
    // Hugging Face's names are one key each.
    const bool is_one_key = leaf.path.size() == 1 && leaf.path[0].text.find('/') == std::string::npos;
    if (!leaf.tensor || leaf.path.empty() || is_one_key) continue;
    const std::string name = plain_name_of(leaf.path, library).text;
    if (const std::optional<std::string> root = root_before(name, library.marks)) {
      if (kind_of_state(leaf).empty()) roots.insert(*root);
    } else if (has_only_factors && kind_of_state(leaf).empty()) {
      const auto other = names_factor(name) ? root_before(name, library.adapter_marks) : std::nullopt;
      has_only_factors = other.has_value();
      if (other) adapter_roots.insert(*other);
    }
  }
  if (roots.empty() && has_only_factors) return adapter_roots;
  const auto has_factors = [&](const std::string& root) {
    return std::ranges::any_of(tree, [&](const Leaf& leaf) {
      const std::string name =
          leaf.tensor && !leaf.path.empty() ? plain_name_of(leaf.path, library).text : "";
      return name.starts_with(root) && names_factor(name) && kind_of_state(leaf).empty();
    });
  };
  // A state may hold a reference model or an average beside the model that is trained.
  const auto is_unusual = [&](const std::string& root) { return !is_usual_root(root, library); };
  std::set<std::string> usual = roots;
  std::erase_if(usual, is_unusual);
  if (usual.empty() || usual.size() == roots.size()) return roots;
  // Where only another model has factors, the usual name is no sign of which one is trained.
  return std::ranges::none_of(usual, has_factors) && std::ranges::any_of(roots, has_factors) ? roots : usual;
}

// Returns the number of the stack that `name` is in, and the rest of the name with its slash.
std::optional<std::pair<std::int64_t, std::string>> place_in_stack(const std::string& name,
                                                                   const Library& library) {
  const std::size_t start = library.stack_stem.size();
  const std::size_t end = name.find('/', start);
  if (start == 0 || !name.starts_with(library.stack_stem) || end == std::string::npos) return std::nullopt;
  const std::optional<std::int64_t> number = parse_index(name.substr(start, end - start));
  if (!number || *number >= kMaxLayers) return std::nullopt;
  return std::pair(*number, name.substr(end));
}

void name_stacked_layers(const Tree& tree, LibraryTree& model) {
  const Library& library = *model.library;
  std::int64_t stacks = 0;
  for (const LibraryTree::Slot& slot : model.slots) {
    if (const auto place = place_in_stack(slot.names[0], library))
      stacks = std::max(stacks, place->first + 1);
  }
  std::int64_t tensors = 0;
  for (LibraryTree::Slot& slot : model.slots) {
    const auto place = place_in_stack(slot.names[0], library);
    const Tensor& tensor = tree[slot.leaf].tensor;
    if (!place || tensor.rank() == 0 || tensor.shape()[0] == 0) continue;
    tensors += std::min(tensor.shape()[0], kMaxModelTensors + 1);
    if (tensors > kMaxModelTensors) throw invalid("its stacks hold more than {} tensors", kMaxModelTensors);
    slot.is_stack = true;
    slot.names.clear();
    for (std::int64_t i = 0; i < tensor.shape()[0]; ++i)
      slot.names.push_back(
          fmt::format("{}{}{}", library.layer_stem, i * stacks + place->first, place->second));
  }
}

LibraryTree model_under(const Tree& tree, const Library& library, const std::string& root) {
  LibraryTree model{.library = &library, .has_usual_root = is_usual_root(root, library)};
  if (!root.empty()) model.root = parse_path(root.substr(0, root.size() - 1));
  for (std::size_t i = 0; i < tree.size(); ++i) {
    const PlainName name = plain_name_of(tree[i].path, library);
    std::string_view reason = kind_of_state(tree[i]);
    if (reason.empty() && !name.text.starts_with(root)) reason = "outside the model";
    if (!reason.empty()) {
      model.left_out.push_back({join(tree[i].path), std::string(reason)});
      continue;
    }
    model.has_own_factors = model.has_own_factors || name.is_own_factor;
    model.slots.push_back(
        {.leaf = i, .names = {name.text.substr(root.size())}, .is_factor = names_factor(name.text)});
  }
  name_stacked_layers(tree, model);
  std::set<std::string_view> taken;
  for (const LibraryTree::Slot& slot : model.slots) {
    const Tensor& tensor = tree[slot.leaf].tensor;
    for (std::int64_t i = 0; i < std::ssize(slot.names); ++i) {
      if (!taken.insert(slot.names[i]).second) throw invalid("it holds {} twice", printable(slot.names[i]));
      (slot.is_factor ? model.factors : model.weights)
          .push_back({parse_path(slot.names[i]), slot.is_stack ? take(tensor, 0, i) : tensor});
    }
  }
  return model;
}

bool is_in_tower_of(const Leaf& plain, const Library& library) {
  const std::string name = join(plain.path);
  return std::ranges::any_of(library.tower, [&](const std::string& pattern) { return fits(name, pattern); });
}

// Returns the layers of a slot as one tensor, or nothing if one is absent or they differ in shape.
Tensor tensor_for(const LibraryTree::Slot& slot, const Tensors& tensors) {
  std::vector<Tensor> layers;
  for (const std::string& name : slot.names) {
    const auto found = tensors.find(name);
    if (found == tensors.end() || (!layers.empty() && found->second.shape() != layers[0].shape())) return {};
    layers.push_back(found->second);
  }
  if (std::ranges::adjacent_find(layers, std::not_equal_to<>(), &Tensor::dtype) != layers.end()) {
    for (Tensor& layer : layers) layer = cast(layer, DType::kFloat32);
  }
  return slot.is_stack ? stack(layers, 0) : layers[0];
}

}  // namespace

bool LibraryTree::has_tower() const {
  const auto is_in = [&](const Leaf& leaf) { return is_in_tower_of(leaf, *library); };
  return std::ranges::any_of(weights, is_in) || std::ranges::any_of(factors, is_in);
}

const Library* library_of(const Tree& tree) {
  for (const Library& library : libraries()) {
    if (!library_roots(tree, library).empty()) return &library;
  }
  return nullptr;
}

std::optional<LibraryTree> unwrap_library(const Tree& tree) {
  for (const Library& library : libraries()) {
    const std::set<std::string> roots = library_roots(tree, library);
    if (roots.empty()) continue;
    if (roots.size() == 1) return model_under(tree, library, *roots.begin());
    const std::vector<std::string> names(roots.begin(), roots.end());
    throw invalid("it holds {} models, and nothing tells which is meant: {}", names.size(), listed(names));
  }
  return std::nullopt;
}

std::vector<LeftOut> leave_out_tower(Tree& plain, const Library& library) {
  std::vector<LeftOut> left_out;
  std::erase_if(plain, [&](const Leaf& leaf) {
    if (!is_in_tower_of(leaf, library)) return false;
    left_out.push_back({join(leaf.path), "the vision tower, which the text model has no place for"});
    return true;
  });
  return left_out;
}

Tree wrap_library(Tree plain, const Library& library) {
  for (Leaf& leaf : plain) {
    std::string name = join(leaf.path);
    const bool is_adapter = names_factor(name);
    if (is_adapter) {
      for (const auto& [ours, stored] : library.own_factors) replace_factor(name, ours, stored);
    } else {
      if (!library.root.empty()) name.insert(0, library.root + "/");
      for (const auto& [ours, stored] : library.spellings) replace_keys(name, ours, stored);
    }
    leaf.path = parse_path(name);
    if (library.joins_modules && !is_adapter)
      leaf.path = Path{{join({leaf.path.begin(), leaf.path.end() - 1})}, leaf.path.back()};
    if (!library.box.empty()) leaf.path.push_back({library.box});
  }
  return plain;
}

Tree in_form_of(const Tree& plain, const Tree& target, const LibraryTree& form) {
  Tensors unplaced;
  for (const Leaf& leaf : plain) unplaced.emplace(join(leaf.path), leaf.tensor);
  Tree placed;
  for (const LibraryTree::Slot& slot : form.slots) {
    const Tensor tensor = tensor_for(slot, unplaced);
    if (!tensor) continue;
    placed.push_back({target[slot.leaf].path, tensor});
    for (const std::string& name : slot.names) unplaced.erase(name);
  }
  for (const Leaf& leaf : plain) {
    if (!unplaced.contains(join(leaf.path))) continue;
    Path path = form.root;
    append(path, leaf.path);
    placed.push_back({std::move(path), leaf.tensor});
  }
  return placed;
}

}  // namespace tensorferry
