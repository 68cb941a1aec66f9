#include "forward/builder.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "view/views.h"

namespace tensorferry {
namespace {

constexpr const char* kRecipeAdvice = "say in the recipe's `forward` section what its layers are made of";

}  // namespace

Builder::Builder(const BoundRecipe& model, const Tree& flat, Weights& weights)
    : weights(weights), model_(model) {
  for (const Leaf& leaf : flat) tensors_[join({leaf.path.begin() + 1, leaf.path.end()})] = leaf.tensor;
  const Value pairs = value("paths");
  for (const Value& pair : pairs.list()) {
    if (pair.list().size() != 2) throw wrong("paths", "a list of pairs");
    spellings_.emplace_back("/" + pair.list()[0].plain() + "/", "/" + pair.list()[1].plain() + "/");
  }
}

std::string Builder::full_path(const std::string& path) const {
  std::string full = "/" + prefix + path + "/";
  for (const auto& [usual, own] : spellings_) {
    if (const std::size_t at = full.find(usual); at != std::string::npos) full.replace(at, usual.size(), own);
  }
  return full.substr(1, full.size() - 2);
}

Value Builder::value(std::string_view key) {
  const auto found = model_.recipe().forward.find(key);
  return found == model_.recipe().forward.end() ? Value() : model_.evaluate(found->second);
}

Error Builder::wrong(std::string_view key, const std::string& wanted) {
  const Expression& expression = model_.recipe().forward.find(key)->second;
  return invalid("{}: `{}` is {}, and the forward pass needs {}", expression.where, key,
                 printable(value(key).json().substr(0, 100)), wanted);
}

double Builder::number(std::string_view key, double absent) {
  const Value found = value(key);
  if (!found.is_null() && !found.number()) throw wrong(key, "a number");
  return found.number().value_or(absent);
}

std::int64_t Builder::count(std::string_view key, std::int64_t absent) {
  const Value found = value(key);
  if (!found.is_null() && found.integer().value_or(-1) < 0) throw wrong(key, "a whole number");
  return found.integer().value_or(absent);
}

std::string Builder::text(std::string_view key) {
  const Value found = value(key);
  return found.is_null() ? "" : found.plain();
}

std::size_t Builder::choice(std::string_view key, std::initializer_list<std::string_view> forms) {
  const std::string form = text(key);
  const auto* found = form.empty() ? forms.begin() : std::ranges::find(forms, form);
  if (found != forms.end()) return found - forms.begin();
  throw wrong(key, "one of " + listed(std::vector<std::string>(forms.begin(), forms.end())));
}

Tensor Builder::take(const std::string& path) {
  const auto found = tensors_.find(full_path(path));
  if (found == tensors_.end()) {
    throw advise(
        invalid("the forward pass needs {}, for which the recipe has no rule", printable(full_path(path))),
        {}, kRecipeAdvice);
  }
  if (!is_wide_float(found->second.dtype())) {
    throw invalid("{} is {}, and a weight must be a float of 16 bits or more", printable(found->first),
                  name_of(found->second.dtype()));
  }
  if (taken_.insert(found->first).second) names_.push_back(found->first);
  return found->second;
}

const SmallWeight* Builder::small(const std::string& path, std::int64_t size) {
  const Tensor tensor = take(path);
  require_shapes(size == 0 || volume(tensor.shape()) == size, path);
  return weights.add_small(full_path(path), tensor);
}

Matrix* Builder::matrix(const std::string& module, std::int64_t inputs, bool adds_bias) {
  const Tensor kernel = take(module + "/kernel");
  const Tensor bias = adds_bias ? take_any(module + "/bias") : Tensor();
  const std::int64_t outputs = volume(kernel.shape()) / inputs;
  require_shapes(outputs * inputs == volume(kernel.shape()) && (!bias || volume(bias.shape()) == outputs),
                 module);
  return weights.add_matrix(full_path(module + "/kernel"), reshape(kernel, {inputs, outputs}), bias);
}

Norm Builder::norm(const std::string& module, std::int64_t width) {
  if (module.empty()) return {};
  const SmallWeight* scale = small(module + "/scale");
  const std::int64_t size = volume(scale->leaf.tensor.shape());
  require_shapes(width % size == 0, module);
  return {size, scale, weightless_norm(size).epsilon, static_cast<float>(number("norm_offset"))};
}

Norm Builder::weightless_norm(std::int64_t size) {
  return {size, nullptr, static_cast<float>(number("epsilon"))};
}

void Builder::require_shapes(bool holds, const std::string& module) const {
  if (holds) return;
  throw advise(
      invalid("the sizes of {} do not fit its place in the forward pass", printable(full_path(module))),
      "the config's sizes contradict each other, or the recipe's `forward` section is not this model's");
}

void Builder::require_all_taken() const {
  std::vector<std::string> left;
  for (const auto& entry : tensors_) {
    if (!taken_.contains(entry.first)) left.push_back(entry.first);
  }
  if (!left.empty())
    throw advise(invalid("the forward pass has no place for {}", listed(left, 3)), {}, kRecipeAdvice);
}

}  // namespace tensorferry
