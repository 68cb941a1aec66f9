// What blocks are built from: the recipe's `forward` section for one layer, and the model's tensors.
#pragma once
#include <set>
#include <utility>

#include "forward/pass.h"
#include "recipe/bound_recipe.h"
#include "tensorferry/error.h"

namespace tensorferry {

// Maps a row for each token to another. It changes nothing but the pass and where its weights are.
class Block {
 public:
  virtual ~Block() = default;
  [[nodiscard]] virtual Rows apply(const Rows& x, Pass& pass) = 0;
  // How many values its Memory holds after so many tokens.
  [[nodiscard]] virtual std::int64_t cache_size(std::int64_t /*tokens*/) const { return 0; }
};

// Every method throws Error if the recipe or a tensor does not fit. A `module` is a path below `prefix`.
class Builder {
 public:
  // `flat` is the model's flat form.
  Builder(const BoundRecipe& model, const Tree& flat, Weights& weights);

  // Null, false, `absent` or empty, if the recipe gives the key no value.
  [[nodiscard]] Value value(std::string_view key);
  [[nodiscard]] bool flag(std::string_view key) { return value(key).is_true(); }
  [[nodiscard]] double number(std::string_view key, double absent = 0);
  [[nodiscard]] std::int64_t count(std::string_view key, std::int64_t absent = 0);
  [[nodiscard]] std::string text(std::string_view key);
  // The position of the key's value in `forms`; 0 if it has none.
  [[nodiscard]] std::size_t choice(std::string_view key, std::initializer_list<std::string_view> forms);

  [[nodiscard]] bool has(const std::string& path) const { return tensors_.contains(prefix + path); }
  [[nodiscard]] Tensor take(const std::string& path);
  // Unset if the model has no such tensor.
  [[nodiscard]] Tensor take_any(const std::string& path) { return has(path) ? take(path) : Tensor(); }
  // A `size` of 0 accepts any.
  [[nodiscard]] const SmallWeight* small(const std::string& path, std::int64_t size = 0);

  // `module/kernel`, whose first axes hold `inputs`, with `module/bias` if there is one and `adds_bias`.
  [[nodiscard]] Matrix* matrix(const std::string& module, std::int64_t inputs, bool adds_bias = true);
  // `module/scale`, to be applied to rows of `width`. An empty `module` gives no norm.
  [[nodiscard]] Norm norm(const std::string& module, std::int64_t width);
  [[nodiscard]] Norm weightless_norm(std::int64_t size);

  // Throws Error unless `holds`: the tensors of `module` have shapes that a block cannot compute with.
  void require_shapes(bool holds, const std::string& module) const;
  // The names of the tensors that were taken since the last call.
  [[nodiscard]] std::vector<std::string> drain_names() { return std::exchange(names_, {}); }
  // Throws Error if a tensor was never taken.
  void require_all_taken() const;

  // By path after the collection.
  [[nodiscard]] const std::map<std::string, Tensor>& tensors() const { return tensors_; }

  Weights& weights;
  std::string prefix;

 private:
  [[nodiscard]] Error wrong(std::string_view key, const std::string& wanted);

  const BoundRecipe& model_;
  std::map<std::string, Tensor> tensors_;
  std::set<std::string> taken_;
  std::vector<std::string> names_;
};

}  // namespace tensorferry
