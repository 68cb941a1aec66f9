#include "recipe/bound_recipe.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "core/error.h"
#include "core/lists.h"
#include "core/model_limits.h"
#include "core/text.h"
#include "format/hf/config.h"
#include "recipe/layer_section.h"

namespace tensorferry {
namespace {

constexpr std::string_view kOuterField = "outer.";

// The remarks that apply to one naming, ready to be tried on many tensors.
class Patterns {
 public:
  Patterns(const std::vector<Remark>& remarks, Naming naming, Scope& scope) : naming_(naming) {
    for (const Remark& remark : remarks) {
      for (const Expression& pattern : naming == Naming::kMaxText ? remark.maxtext : remark.hf) {
        const auto add = [&] {
          if (scope.holds(remark.when))
            entries_.emplace_back(scope.text(pattern), printable(scope.text(remark.say)));
        };
        pattern.mentions(kLayer) ? scope.for_each(kLayer, add) : add();
      }
    }
  }

  // Returns the message of the first remark that matches the leaf, or null.
  [[nodiscard]] const std::string* about(const Leaf& leaf) const {
    std::string name = join(leaf.path);
    if (naming_ == Naming::kMaxText) name.erase(0, name.find('/') + 1);
    const auto found =
        std::ranges::find_if(entries_, [&](const auto& entry) { return fits(name, entry.first); });
    return found == entries_.end() ? nullptr : &found->second;
  }

 private:
  Naming naming_;
  std::vector<std::pair<std::string, std::string>> entries_;
};

float folded_constant(Scope& scope, const Expression& expression, float absent) {
  if (!expression) return absent;
  const auto value = static_cast<float>(scope.number(expression));
  if (std::isfinite(value) && (value != 0 || absent == 0)) return value;
  throw invalid("{}: `{}` is {}, which cannot be undone", expression.where, printable(expression.source),
                value);
}

// A stack of tensors goes by its first.
std::set<std::string> first_hf_names(std::span<const Mapping> mappings) {
  std::set<std::string> names;
  for (const Mapping& mapping : mappings) {
    for (std::size_t part = 0; part < mapping.hf.size(); ++part) names.insert(mapping.hf_name(part, 0));
  }
  return names;
}

}  // namespace

BoundRecipe::BoundRecipe(std::shared_ptr<const Recipe> recipe, Value config, const std::string& model)
    : recipe_(std::move(recipe)), scope_(recipe_->let, recipe_->indices) {
  for (const char* name : kGivenVariables) scope_.set(name, {});
  if (!model.empty()) scope_.set("model", model);
  set_config(std::move(config));
  bind_tensors({});
}

void BoundRecipe::set_config(Value config) {
  config_ = std::move(config);
  scope_.set("outer", config_);
  scope_.set("config", text_fields(config_, recipe_->defaults));
}

void BoundRecipe::bind_tensors(const Tree& tree) {
  auto tensors = std::make_shared<Tensors>(tree.size());
  for (const Leaf& leaf : tree) {
    if (leaf.tensor) tensors->emplace(join(leaf.path), leaf.tensor);
  }
  tensors_ = tensors;
  scope_.set_shapes([tensors](const std::string& name) {
    const auto is_match = [&](const auto& entry) {
      return entry.second.rank() > 0 && fits(entry.first, name);
    };
    const bool is_pattern = name.find('*') != std::string::npos;
    const auto found = is_pattern ? std::ranges::find_if(*tensors, is_match) : tensors->find(name);
    if (found == tensors->end()) return Value();
    return Value(Value::List(found->second.shape().begin(), found->second.shape().end()));
  });
}

void BoundRecipe::set_maxtext_source(bool is_recorded, bool is_complete) {
  scope_.set("is_maxtext", true);
  scope_.set("recorded", is_recorded);
  scope_.set("complete", is_complete);
}

Value BoundRecipe::variable(const std::string& name) const {
  const auto found = recipe_->let.find(name);
  return found == recipe_->let.end() ? Value() : scope_.evaluate(found->second);
}

const Choice::Form& BoundRecipe::chosen(const Choice& choice) const {
  const std::string& where = recipe_->let.at(choice.name).where;
  const Value value = scope_.variable(choice.name, where);
  if (value.is_null()) return choice.forms.front();
  const std::string name = value.plain();
  const auto form = std::ranges::find(choice.forms, name, &Choice::Form::name);
  if (form != choice.forms.end()) return *form;
  throw invalid("{}: `{}` has no form `{}`", where, printable(choice.name), printable(name));
}

void BoundRecipe::choose(const Forms& forms) {
  for (const Choice& choice : recipe_->choices) {
    if (!forms.contains(choice.name)) continue;
    scope_.set(choice.name, forms.at(choice.name));
    chosen(choice);
  }
}

Forms BoundRecipe::choices() const {
  Forms forms;
  for (const Choice& choice : recipe_->choices) forms[choice.name] = chosen(choice).name;
  for (const Choice* choice : open_choices()) forms.erase(choice->name);
  return forms;
}

std::vector<const Choice*> BoundRecipe::open_choices() const {
  std::vector<const Choice*> open;
  for (const Choice& choice : recipe_->choices) {
    if (scope_.variable(choice.name, recipe_->let.at(choice.name).where).is_null()) open.push_back(&choice);
  }
  return open;
}

Forms BoundRecipe::hidden_choices() const {
  BoundRecipe unrecorded(recipe_, config_);
  unrecorded.set_maxtext_source(false, false);
  Forms all = choices();
  Forms hidden;
  for (const Choice* choice : unrecorded.open_choices()) hidden[choice->name] = all[choice->name];
  return hidden;
}

Error BoundRecipe::unsettled() const {
  const Choice& choice = *open_choices().at(0);
  const std::vector<std::string> advice = messages(recipe_->ask);
  return advise(
      invalid("nothing records whether its {} ordering is {}, and the wrong one gives another model",
              printable(choice.name),
              fmt::join(mapped(choice.forms, [](const Choice::Form& form) { return printable(form.name); }),
                        " or ")),
      {}, advice.empty() ? "pass --model with the model_name of the MaxText run" : advice.front());
}

std::ptrdiff_t BoundRecipe::names_missing() const {
  return std::ranges::count_if(
      mappings(), [&](const Mapping& mapping) { return !tensors_->contains(mapping.hf_name(0, 0)); });
}

void BoundRecipe::detect_choices() {
  // Forms are ranked by missing names, so that the usual spelling needs no trials.
  std::ptrdiff_t fewest = names_missing();
  const Forms settled = choices();
  for (const Choice& choice : recipe_->choices) {
    if (!settled.contains(choice.name)) continue;
    const Choice::Form& usual = chosen(choice);
    choose({{choice.name, usual.name}});
    for (const Choice::Form& form : choice.forms) {
      if (&form == &usual || fewest == 0) continue;
      BoundRecipe trial = *this;
      trial.choose({{choice.name, form.name}});
      std::ptrdiff_t missing = fewest;
      refusal_of([&] { missing = trial.names_missing(); });  // The config's sizes may rule this form out.
      if (missing < fewest) choose({{choice.name, form.name}});
      fewest = std::min(fewest, missing);
    }
  }
}

std::string BoundRecipe::respelled(std::string name) const {
  for (const Renaming& renaming : recipe_->renamings) {
    if (!scope_.holds(renaming.when)) continue;
    name = fmt::format(".{}.", name);
    for (const auto& [usual, other] : renaming.keys) {
      if (const std::size_t at = name.find(usual); at != std::string::npos)
        name.replace(at, usual.size(), other);
    }
    name = name.substr(1, name.size() - 2);
  }
  for (const Choice& choice : recipe_->choices) {
    for (const auto& [usual, other] : chosen(choice).prefixes) {
      if (name.starts_with(usual)) return name.replace(0, usual.size(), other);
    }
  }
  return name;
}

std::vector<std::string> BoundRecipe::messages(const std::vector<Remark>& remarks) const {
  std::vector<std::string> texts;
  for (const Remark& remark : remarks) {
    if (remark.hf.empty() && remark.maxtext.empty() && scope_.holds(remark.when))
      texts.push_back(printable(scope_.text(remark.say)));
  }
  return texts;
}

void BoundRecipe::require_unambiguous() const {
  const std::vector<std::string> conflicts = messages(recipe_->ambiguous);
  if (conflicts.empty()) return;
  throw advise(invalid("its config is ambiguous: {}", conflicts.front()), {},
               "keep one of the two in config.json, with the values that the model was trained with");
}

void BoundRecipe::check_refusals(const Tree& tree, Naming naming) const {
  require_unambiguous();
  if (const std::vector<std::string> reasons = messages(recipe_->refuse); !reasons.empty())
    throw invalid("{}", reasons.front());
  const Patterns refused(recipe_->refuse, naming, scope_);
  for (const Leaf& leaf : tree) {
    if (const std::string* reason = refused.about(leaf))
      throw mismatch("it has {}: {}", printable(leaf.path), *reason);
  }
}

std::vector<LeftOut> BoundRecipe::leave_out(Tree& tree, Naming naming) const {
  const Patterns unwanted(recipe_->leave_out, naming, scope_);
  std::vector<LeftOut> left_out;
  std::erase_if(tree, [&](const Leaf& leaf) {
    const std::string* reason = unwanted.about(leaf);
    if (reason != nullptr) left_out.push_back({join(leaf.path), *reason});
    return reason != nullptr;
  });
  return left_out;
}

std::vector<BoundRecipe::Duplicate> BoundRecipe::duplicates(Copies which) const {
  std::vector<Duplicate> all;
  for (const Copy& copy : recipe_->copies) {
    const auto add = [&] {
      const bool is_wanted = which == Copies::kExpected
                                 ? copy.expected && scope_.holds(copy.expected)
                                 : which == Copies::kAll || copy.may_differ == (which == Copies::kMayDiffer);
      if (!is_wanted || !scope_.holds(copy.when)) return;
      all.push_back(
          {respelled(scope_.text(copy.hf)), respelled(scope_.text(copy.of)), scope_.text(copy.say)});
    };
    copy.hf.mentions(kPrediction) && recipe_->indices.contains(kPrediction)
        ? scope_.for_each(kPrediction, add)
        : add();
  }
  return all;
}

void BoundRecipe::for_each_rest_tensor(const RestVisitor& visit) const {
  for (const RestRule& rule : recipe_->rest) visit_rest(rule, scope_, visit);
}

std::int64_t BoundRecipe::predictions() const {
  const auto count = recipe_->indices.find(kPrediction);
  return count == recipe_->indices.end() ? 0 : scope_.integer(count->second, 0, kMaxLayers);
}

LayerPlan BoundRecipe::plan() const { return evaluate_plan(*recipe_, scope_); }

Mapping BoundRecipe::work_out(const Rule& rule) const {
  Mapping mapping{.rule = &rule};
  for (const Expression& name : rule.hf) {
    Mapping::Name text;
    std::string* half = &text.head;
    for (const Expression& piece : name.operands) {
      if (piece.kind == Expression::Kind::kName && piece.name == rule.stacks) {
        half = &text.tail;
      } else {
        *half += scope_.text(piece);
      }
    }
    mapping.hf.push_back({respelled(text.head), text.tail});
  }
  for (const Expression& path : rule.maxtext) mapping.maxtext.push_back(scope_.text(path));
  if (rule.gain) mapping.gain = scope_.text(rule.gain);
  if (!rule.stacks.empty())
    mapping.stacked = scope_.integer(recipe_->indices.at(rule.stacks), 1, kMaxModelTensors);
  for (const auto& [axis, size] : rule.sizes) mapping.sizes[axis] = scope_.integer(size, 1, kMaxAxisSize);
  mapping.scale = folded_constant(scope_, rule.scale, 1);
  mapping.offset = folded_constant(scope_, rule.offset, 0);
  if (rule.pad && !scope_.evaluate(rule.pad).is_null())
    mapping.padded = scope_.integer(rule.pad, 1, kMaxAxisSize);
  return mapping;
}

void BoundRecipe::repeat(const Rule& rule, std::size_t level, const std::function<void()>& action) const {
  const auto holds = [&](const Expression& condition) { return scope_.holds(condition); };
  if (level < rule.repeats.size()) {
    const std::string& index = rule.repeats[level];
    scope_.for_each(
        index, [&] { repeat(rule, level + 1, action); }, index == kLayer ? predictions() : 0);
  } else if (std::ranges::all_of(rule.conditions, holds)) {
    action();
  }
}

std::vector<Mapping> BoundRecipe::mappings() const { return expand(recipe_->rules); }

std::vector<Mapping> BoundRecipe::mappings(const Library& library) const {
  const auto section = recipe_->libraries.find(library.name);
  if (section == recipe_->libraries.end()) {
    throw advise(invalid("the recipe {} has no names for {}", printable(recipe_->name), library.title), {},
                 "write them under `libraries` in a recipe (docs/recipes.md), and pass it with --recipe");
  }
  std::vector<Mapping> own = expand(section->second.rules);
  const std::set<std::string> covered = first_hf_names(own);
  const std::set<std::string> needed = first_hf_names(mappings());
  std::vector<std::string> odd;
  std::ranges::set_difference(needed, covered, std::back_inserter(odd));
  if (!odd.empty())
    throw invalid("{} has no place for {}, which this config's model has", library.title, listed(odd, 3));
  std::ranges::set_difference(covered, needed, std::back_inserter(odd));
  if (!odd.empty())
    throw invalid("{} needs {}, which this config's model lacks", library.title, listed(odd, 3));
  return own;
}

std::vector<Mapping> BoundRecipe::expand(const std::vector<Rule>& rules) const {
  std::vector<Mapping> mappings;
  std::set<std::string> names;
  std::int64_t tensors = 0;
  for (const Rule& rule : rules) {
    const auto claim = [&](const std::string& name) {
      if (std::ssize(name) > kMaxWeightNameBytes)
        throw invalid("{}: this rule gives a name of more than {} bytes", rule.where, kMaxWeightNameBytes);
      if (!names.insert(name).second) throw invalid("{}: a second rule for {}", rule.where, printable(name));
    };
    repeat(rule, 0, [&] {
      const Mapping& mapping = mappings.emplace_back(work_out(rule));
      for (std::size_t part = 0; part < mapping.hf.size(); ++part) claim(mapping.hf_name(part, 0));
      std::ranges::for_each(mapping.maxtext, claim);
      if (rule.gain) claim(mapping.gain);
      tensors += std::max(mapping.members() * std::ssize(mapping.hf), std::ssize(mapping.maxtext));
      if (tensors > kMaxModelTensors)
        throw invalid("the config describes more than {} tensors", kMaxModelTensors);
    });
  }
  return mappings;
}

std::vector<std::string> BoundRecipe::arguments() const {
  std::vector<std::string> arguments;
  for (const auto& [key, expression] : recipe_->arguments) {
    if (!scope_.evaluate(expression).is_null())
      arguments.push_back(printable(key + "=" + scope_.text(expression)));
  }
  // A user's recipe may name no preset, and one that a config such as dpo.yml names would change the model.
  if (arguments.empty() || !arguments.front().starts_with("model_name="))
    arguments.insert(arguments.begin(), "model_name=default");
  return arguments;
}

std::vector<std::string> BoundRecipe::edit_config_for_export() { return apply(recipe_->edits); }

std::vector<std::string> BoundRecipe::edit_config_for(const Library& library) {
  const auto section = recipe_->libraries.find(library.name);
  return section == recipe_->libraries.end() ? std::vector<std::string>() : apply(section->second.computes);
}

std::vector<std::string> BoundRecipe::apply(const std::vector<Edit>& edits) {
  std::vector<std::string> notes;
  for (const Edit& edit : edits) {
    if (!scope_.holds(edit.when)) continue;
    notes.push_back(printable(scope_.text(edit.say)));
    Value::Map changes;
    Value::Map outer_changes;
    for (const auto& [key, expression] : edit.set) {
      const bool is_outer = key.starts_with(kOuterField);
      (is_outer ? outer_changes : changes)[key.substr(is_outer ? kOuterField.size() : 0)] =
          scope_.traversed(expression);
    }
    if (edit.text_only && scope_.holds(edit.text_only)) {
      config_ = text_model_alone(config_);
      // The detected prefixes belonged to a part of a larger model.
      for (const Choice& choice : recipe_->choices) {
        if (!chosen(choice).prefixes.empty()) choose({{choice.name, choice.forms.front().name}});
      }
    }
    const Value edited = with_text_fields(config_, changes);
    set_config(outer_changes.empty() ? edited : edited.merged(outer_changes));
  }
  return notes;
}

bool BoundRecipe::choose_export_prefix() {
  const Value form = variable("export_prefix");
  if (form.is_true()) choose({{"prefix", form.plain()}});
  return form.is_true();
}

}  // namespace tensorferry
