// A model family as data: a recipe file, with all that it includes. docs/recipes.md is the reference.
#pragma once
#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "recipe/axes.h"
#include "recipe/expression.h"
#include "recipe/rest_rules.h"

namespace tensorferry {

struct LayerPattern;

inline constexpr int kRecipeVersion = 1;

// The variables that every recipe has. BoundRecipe sets their values.
inline constexpr std::array kGivenVariables{"config",    "outer",      "model",    "multimodal",
                                            "exporting", "is_maxtext", "recorded", "complete"};

// Pairs Hugging Face tensors with MaxText's. Towards MaxText the steps are: stack, rearrange, scale, offset,
// pad. In a library's rule, `maxtext` and the right side of `axes` are that library's.
struct Rule {
  std::string where;
  std::vector<Expression> conditions;  // its own, and those of the groups around it
  std::vector<Expression> hf;
  std::vector<Expression> maxtext;   // full paths of the flat form, starting with the collection
  std::vector<std::string> repeats;  // the indices that both sides have
  std::string stacks;                // the index that only `hf` has, and that becomes the first axis
  Axes axes;
  Definitions sizes;  // the size of each named axis
  Expression scale;
  Expression offset;
  Expression pad;  // the length of MaxText's first axis
  std::optional<DType> dtype;
  std::optional<DType> integers;  // the usual dtype of a Hugging Face table that MaxText holds as floats
  // The path of a vector that only MaxText has, and that multiplies the first axis of the rule's tensors.
  Expression gain;
  bool cuts = false;          // `pad` is a library's `rows`, which may be fewer than Hugging Face has
  bool inputs_first = false;  // Hugging Face stores the matrix as [in, out]
};

// A way in which checkpoints of one model differ. The variable `name` holds the form in use.
struct Choice {
  struct Form {
    std::string name;
    std::map<std::string, std::string> prefixes;  // maps a prefix of a rule's name to the prefix in the files
  };
  std::string name;
  std::vector<Form> forms;
};

// Replaces keys inside the rules' Hugging Face names, one pair after the other.
struct Renaming {
  Expression when;
  std::vector<std::pair<std::string, std::string>> keys;  // each has a dot at both ends
};

// An entry of `refuse`, `leave_out`, `inexact` and the like. In a pattern, * stands for any text.
struct Remark {
  Expression when;
  std::vector<Expression> hf;
  std::vector<Expression> maxtext;  // matched against the path after the collection
  Expression say;
};

// A Hugging Face tensor that some files hold though it only repeats another.
struct Copy {
  Expression when;
  Expression hf;
  Expression of;
  Expression say;       // the fix to suggest if the two differ, or the warning if they may
  Expression expected;  // whether an export writes it though no record says that the source had it
  bool may_differ = false;
};

// A change to config.json that makes it describe an export correctly.
struct Edit {
  Expression when;
  Expression text_only;
  Definitions set;
  Expression say;
};

// A family in a library of libraries.h.
struct LibraryRules {
  std::vector<Rule> rules;
  std::vector<Edit> computes;  // what the library computes whatever a config says
};

struct Recipe {
  std::string name;
  std::string summary;
  std::vector<std::string> model_types;
  // Maps a MaxText model name to the fields of its config.json, or to the reason why it is refused.
  Value::Map models;
  Value::Map defaults;
  Definitions let;
  Definitions indices;
  std::shared_ptr<const LayerPattern> pattern;
  Definitions layers;  // the expressions under `layers`, which give a LayerPlan its numbers
  std::vector<Choice> choices;
  std::vector<Renaming> renamings;
  std::vector<Rule> rules;
  std::vector<Copy> copies;
  std::vector<RestRule> rest;
  std::vector<Remark> refuse, leave_out, ambiguous, inexact, ask, warnings, notes;
  std::vector<Edit> edits;
  std::vector<std::pair<std::string, Expression>> arguments;
  Definitions forward;  // evaluated for each layer
  std::map<std::string, LibraryRules> libraries;
};

// `file` names the text in errors. Throws Error, with file and line, if the recipe is wrong.
[[nodiscard]] Recipe parse_recipe(std::string_view text, const std::string& file);

}  // namespace tensorferry
