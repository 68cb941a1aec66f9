// Gives blocks their settings, from the recipe's `forward` section for one layer, and the model's tensors.
#pragma once
#include <set>
#include <utility>

#include "forward/pass.h"
#include "recipe/bound_recipe.h"
#include "tensorferry/error.h"

namespace tensorferry {

// Maps each token's row to a new row. It changes only the Pass and which weights are in memory.
class Block {
 public:
  virtual ~Block() = default;
  [[nodiscard]] virtual Rows apply(const Rows& x, Pass& pass) = 0;
  // Returns how many values the block's KvCache holds after `tokens` tokens.
  [[nodiscard]] virtual std::int64_t cache_size(std::int64_t /*tokens*/) const { return 0; }
  // Returns whether later layers use that cache too.
  [[nodiscard]] virtual bool shares_cache() const { return false; }
};

// Every method throws Error if the recipe or a tensor does not fit. A `module` is a path below `prefix`.
class Builder {
 public:
  // `flat` is the model's flat form.
  Builder(const BoundRecipe& model, const Tree& flat, Weights& weights);

  // If the recipe gives `key` no value, these return null, false, `absent` or an empty string.
  [[nodiscard]] Value value(std::string_view key);
  [[nodiscard]] bool flag(std::string_view key) { return value(key).is_true(); }
  [[nodiscard]] double number(std::string_view key, double absent = 0);
  [[nodiscard]] std::int64_t count(std::string_view key, std::int64_t absent = 0);
  [[nodiscard]] std::string text(std::string_view key);
  // Returns the index of the key's value in `forms`, or 0 if the key has no value.
  [[nodiscard]] std::size_t choice(std::string_view key, std::initializer_list<std::string_view> forms);

  // Returns the full path of a tensor, as the recipe's `paths` spell it for this model.
  [[nodiscard]] std::string full_path(const std::string& path) const;
  [[nodiscard]] bool has(const std::string& path) const { return tensors_.contains(full_path(path)); }
  [[nodiscard]] Tensor take(const std::string& path);
  // Returns an unset Tensor if the model has none at `path`.
  [[nodiscard]] Tensor take_any(const std::string& path) { return has(path) ? take(path) : Tensor(); }
  // A `size` of 0 accepts any size.
  [[nodiscard]] const SmallWeight* small(const std::string& path, std::int64_t size = 0);

  // Takes `module/kernel`, whose leading axes have `inputs` elements, and `module/bias` if it exists and
  // `adds_bias` is set.
  [[nodiscard]] Matrix* matrix(const std::string& module, std::int64_t inputs, bool adds_bias = true);
  // Returns the norm with `module/scale`, for rows of `width`. An empty `module` gives the identity.
  [[nodiscard]] Norm norm(const std::string& module, std::int64_t width);
  [[nodiscard]] Norm weightless_norm(std::int64_t size);

  // Unless `holds`, throws an Error saying that the block cannot use the shapes of the tensors of `module`.
  void require_shapes(bool holds, const std::string& module) const;
  // Returns the names of the tensors that were taken since the last call.
  [[nodiscard]] std::vector<std::string> drain_names() { return std::exchange(names_, {}); }
  // Throws Error if a tensor was never taken.
  void require_all_taken() const;

  // Returns the model's tensors, keyed by their path without the collection.
  [[nodiscard]] const std::map<std::string, Tensor>& tensors() const { return tensors_; }

  Weights& weights;
  std::string prefix;
  // The shape of the key kernel of the layer that fills each shared cache.
  std::map<std::string, Shape> shared_keys;

 private:
  [[nodiscard]] Error wrong(std::string_view key, const std::string& wanted);

  const BoundRecipe& model_;
  std::map<std::string, Tensor> tensors_;
  std::vector<std::pair<std::string, std::string>> spellings_;  // each has a slash at both ends
  std::set<std::string> taken_;
  std::vector<std::string> names_;
};

}  // namespace tensorferry
