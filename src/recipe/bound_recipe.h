// A recipe bound to one config, and to what is known of the checkpoint at hand.
//
// A Recipe (recipe.h) is a parsed file, whose Expressions a Scope (scope.h) evaluates. A BoundRecipe expands
// its Rules into one Mapping for each weight (mapping.h), which converts tensors between Hugging Face's names
// and MaxText's flat form. factors.h converts LoRA factors by the same Mappings.
#pragma once
#include <memory>
#include <string>
#include <vector>

#include "maxtext/layers.h"
#include "recipe/libraries.h"
#include "recipe/mapping.h"
#include "recipe/scope.h"
#include "tensorferry/convert.h"
#include "tensorferry/error.h"

namespace tensorferry {

enum class Naming : std::uint8_t { kHuggingFace, kMaxText, kLibrary };

// The form of each choice, by the choice's name.
using Forms = std::map<std::string, std::string>;

// Its const methods share a cache, so one thread uses it at a time.
class BoundRecipe {
 public:
  // A tensor that some files hold though it only repeats `original`.
  struct Duplicate {
    std::string name;
    std::string original;
    std::string fix;  // what to suggest if the two differ, or the warning if they may
  };

  // Selects duplicates by the keys of their Copy.
  enum class Copies : std::uint8_t { kAll, kExact, kMayDiffer, kExpected };

  // `config` is all of config.json, and `model` is a MaxText model name or empty. Throws Error if a field is
  // of another kind than its default.
  BoundRecipe(std::shared_ptr<const Recipe> recipe, Value config, const std::string& model = {});

  // These set the variables that the recipe's expressions see.
  void set_config(Value config);
  void set_multimodal(bool multimodal) { scope_.set("multimodal", multimodal); }
  void set_exporting() { scope_.set("exporting", true); }
  // Says that the weights have MaxText's names, whether a conversion recorded how they were made, and whether
  // that conversion left nothing out.
  void set_maxtext_source(bool is_recorded, bool is_complete);
  // Makes `tree` the checkpoint that the recipe's shape() sees, and that tensors() returns.
  void bind_tensors(const Tree& tree);
  // Sets each choice in `forms` to the given form. Throws Error if the choice has no such form.
  void choose(const Forms& forms);
  // Gives each choice the form under which tensors() lacks the fewest of the model's Hugging Face names.
  void detect_choices();
  // Changes the config as the recipe's `export` says, and returns a note for each change.
  std::vector<std::string> edit_config_for_export();
  // Changes the config to describe what `library` computes, and returns how the two differed.
  std::vector<std::string> edit_config_for(const Library& library);
  // Gives `prefix` the form `export_prefix`, if that is set. Returns whether it was.
  bool choose_export_prefix();

  [[nodiscard]] const Recipe& recipe() const { return *recipe_; }
  [[nodiscard]] const std::shared_ptr<const Recipe>& shared_recipe() const { return recipe_; }
  [[nodiscard]] const Value& config() const { return config_; }
  [[nodiscard]] const Tensors& tensors() const { return *tensors_; }
  // Returns null for a variable that the recipe does not define.
  [[nodiscard]] Value variable(const std::string& name) const;
  [[nodiscard]] Value evaluate(const Expression& expression) const { return scope_.evaluate(expression); }
  // Calls `action` once for each layer, with the index `layer` set for evaluate().
  void for_each_layer(const std::function<void()>& action) const { scope_.for_each(kLayer, action); }

  [[nodiscard]] bool is_multimodal() const { return scope_.variable("multimodal", "").is_true(); }
  // Returns whether the recipe has rules for this model's vision tower.
  [[nodiscard]] bool has_tower() const { return variable("has_tower").is_true(); }
  // Returns the form of each choice that is not open. A choice is open while its variable is null, and its
  // rules are then those of its first form.
  [[nodiscard]] Forms choices() const;
  [[nodiscard]] std::vector<const Choice*> open_choices() const;
  // Returns the forms of those choices that MaxText's tensors do not show, such as the rotary ordering. The
  // form of an open one is empty.
  [[nodiscard]] Forms hidden_choices() const;
  // Returns the error that a choice is open, with the recipe's advice.
  [[nodiscard]] Error unsettled() const;
  // Returns a rule's Hugging Face name as the chosen forms and the recipe's `renames` spell it.
  [[nodiscard]] std::string respelled(std::string name) const;

  // Throws Error if the config spells one setting in two ways that conflict.
  void require_unambiguous() const;
  // Throws Error if the recipe refuses the config, or a tensor of `tree`.
  void check_refusals(const Tree& tree, Naming naming) const;
  // Removes from `tree` what the recipe leaves out, and returns that.
  [[nodiscard]] std::vector<LeftOut> leave_out(Tree& tree, Naming naming) const;
  [[nodiscard]] std::vector<std::string> notes() const { return messages(recipe_->notes); }
  [[nodiscard]] std::vector<std::string> warnings() const { return messages(recipe_->warnings); }
  // Returns each way in which MaxText, even under the launcher, would compute another model.
  [[nodiscard]] std::vector<std::string> inexact() const { return messages(recipe_->inexact); }
  [[nodiscard]] std::vector<Duplicate> duplicates(Copies which = Copies::kAll) const;
  // Calls `visit` for each tensor that the recipe's `rest` describes.
  void for_each_rest_tensor(const RestVisitor& visit) const;

  [[nodiscard]] LayerPlan plan() const;
  // Returns how many multi-token-prediction layers follow the layers of plan().
  [[nodiscard]] std::int64_t predictions() const;
  // Throws Error if the model has an absurd number of tensors, or if two rules give one name.
  [[nodiscard]] std::vector<Mapping> mappings() const;
  // Returns the mappings between Hugging Face's names and those of `library`. Throws Error if the recipe has
  // none, or they are not for just the weights of mappings().
  [[nodiscard]] std::vector<Mapping> mappings(const Library& library) const;
  // Returns MaxText's arguments for the model, as key=value.
  [[nodiscard]] std::vector<std::string> arguments() const;

 private:
  // Returns the message of each remark whose `when` is true.
  [[nodiscard]] std::vector<std::string> messages(const std::vector<Remark>& remarks) const;
  const Choice::Form& chosen(const Choice& choice) const;
  [[nodiscard]] std::ptrdiff_t names_missing() const;
  [[nodiscard]] std::vector<Mapping> expand(const std::vector<Rule>& rules) const;
  std::vector<std::string> apply(const std::vector<Edit>& edits);
  [[nodiscard]] Mapping work_out(const Rule& rule) const;
  void repeat(const Rule& rule, std::size_t level, const std::function<void()>& action) const;

  std::shared_ptr<const Recipe> recipe_;
  Value config_;
  mutable Scope scope_;
  std::shared_ptr<const Tensors> tensors_;
};

}  // namespace tensorferry
