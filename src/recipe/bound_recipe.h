// One model: a recipe, a config, and what is known of the checkpoint at hand.
#pragma once
#include <memory>
#include <string>
#include <vector>

#include "maxtext/layers.h"
#include "recipe/mapping.h"
#include "recipe/scope.h"
#include "tensorferry/convert.h"

namespace tensorferry {

enum class Naming : std::uint8_t { kHuggingFace, kMaxText };

class BoundRecipe {
 public:
  // `config` is all of config.json. Throws Error if a field is of another kind than its default.
  BoundRecipe(std::shared_ptr<const Recipe> recipe, Value config);

  [[nodiscard]] const Recipe& recipe() const { return *recipe_; }
  [[nodiscard]] const Value& config() const { return config_; }
  [[nodiscard]] Scope& scope() { return scope_; }

  // Makes `tree` the checkpoint that the recipe's shape() looks at, and that tensors() gives.
  void bind_tensors(const Tree& tree);
  [[nodiscard]] const Tensors& tensors() const { return *tensors_; }

  // Acts as --multimodal would, if the recipe has rules for a tower of this model.
  void include_tower();

  // Gives each choice the form under which tensors() lacks the fewest of the model's Hugging Face names.
  void detect_choices();
  // Throws Error unless `form` is one of the choice's.
  void choose(const Choice& choice, const std::string& form);
  // The form of each choice.
  [[nodiscard]] std::map<std::string, std::string> choices();
  // A rule's Hugging Face name as the chosen forms spell it.
  [[nodiscard]] std::string respelled(std::string name);

  // Throws Error if the recipe refuses the config, or a tensor of `tree`.
  void check_refusals(const Tree& tree, Naming naming);
  // Removes from `tree` what the recipe leaves out.
  [[nodiscard]] std::vector<LeftOut> leave_out(Tree& tree, Naming naming);
  // What those of `remarks` say whose conditions hold.
  [[nodiscard]] std::vector<std::string> messages(const std::vector<Remark>& remarks);

  [[nodiscard]] LayerPlan plan();
  // Throws Error if the model has an absurd number of tensors, or if two rules give one name.
  [[nodiscard]] std::vector<Mapping> mappings();
  [[nodiscard]] std::vector<std::string> arguments();

  // Changes the config as the recipe's `export` says, and returns a note for each change.
  std::vector<std::string> prepare_export();

 private:
  void set_config(Value config);
  const Choice::Form& chosen(const Choice& choice);
  std::ptrdiff_t names_missing();
  Mapping work_out(const Rule& rule);
  void repeat(const Rule& rule, std::size_t level, const std::function<void()>& action);

  std::shared_ptr<const Recipe> recipe_;
  Value config_;
  Scope scope_;
  std::shared_ptr<const Tensors> tensors_;
};

}  // namespace tensorferry
