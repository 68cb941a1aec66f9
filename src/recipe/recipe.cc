#include "recipe/recipe.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/lists.h"
#include "core/model_limits.h"
#include "core/text.h"
#include "recipe/catalog.h"
#include "recipe/forward_keys.h"
#include "recipe/layer_section.h"
#include "recipe/libraries.h"
#include "recipe/scope.h"
#include "recipe/yaml.h"

namespace tensorferry {
namespace {

// What the groups around a rule add to it.
struct Group {
  std::vector<Expression> conditions;
  std::string hf;
  std::string maxtext;
  Definitions sizes;
  LibraryRules* library = nullptr;  // the section that the group is in, if it is a library's

  [[nodiscard]] const char* path_key() const { return library != nullptr ? "path" : "maxtext"; }
};

Value to_value(const Yaml& node) {
  if (node.kind == Yaml::Kind::kList) {
    Value::List list;
    for (const Yaml& item : node.children) list.push_back(to_value(item));
    return list;
  }
  if (node.kind == Yaml::Kind::kMap) {
    Value::Map map;
    for (const Yaml& entry : node.children) map[entry.key] = to_value(entry);
    return map;
  }
  if (node.kind == Yaml::Kind::kQuoted) return node.scalar;
  // As a string, this would count as true.
  if (node.scalar == "no" || node.scalar == "off")
    throw node.error("write false, or put quotes around a text");
  return parse_constant(node.scalar).value_or(node.scalar);
}

class Loader {
 public:
  Recipe load(const Yaml& file) {
    read_file(file, {});
    recipe_.name = printable(file.at("name").text());
    if (recipe_.name.empty() || recipe_.name == "null") throw file.at("name").error("`name` is empty");
    if (const Yaml* summary = file.find("summary")) recipe_.summary = summary->text();
    for (const Yaml& type : file.at("model_types").items()) recipe_.model_types.push_back(type.text());
    for (const Yaml& model : file.entries("models")) read_model(model);
    if (recipe_.rules.empty()) throw file.error("`tensors` is missing");
    if (!recipe_.indices.contains(kLayer) || !recipe_.pattern)
      throw file.error("`indices.layer` or `layers.scheme` is missing; blocks/decoder gives both");
    recipe_.let.try_emplace("layer_path", parse_template("decoder/layers_{layer}", file.where));
    check_names();
    for (Rule& rule : recipe_.rules) find_indices(rule);
    for (auto& [name, library] : recipe_.libraries) {
      for (Rule& rule : library.rules) find_indices(rule);
    }
    return std::move(recipe_);
  }

 private:
  // Every expression passes through here, so that it is counted, and its names are checked once all files are
  // read.
  Expression noted(Expression expression) {
    note_names(expression);
    return expression;
  }

  void note_names(const Expression& expression) {
    if (expression) require_at_most(++terms_, kMaxTerms, "terms in its expressions", expression.where);
    if (expression.kind == Expression::Kind::kName) names_.try_emplace(expression.name, expression.where);
    for (const Expression& operand : expression.operands) note_names(operand);
  }

  Expression formula(const Yaml* node) {
    return node != nullptr ? noted(parse_expression(node->text(), node->where)) : Expression();
  }

  Expression text(const Yaml& node) { return noted(parse_template(node.text(), node.where)); }

  Expression name_in(const std::string& prefix, char separator, const Yaml& node) {
    return noted(parse_template(prefix.empty() ? node.text() : prefix + separator + node.text(), node.where));
  }

  // A quoted scalar is a string, and anything else is an expression.
  Expression definition(const Yaml& node) {
    if (node.kind == Yaml::Kind::kQuoted) return text(node);
    if (node.kind != Yaml::Kind::kList) return formula(&node);
    Expression list{.kind = Expression::Kind::kCall, .name = "list", .where = node.where};
    for (const Yaml& item : node.children) list.operands.push_back(definition(item));
    return list;
  }

  void define(Definitions& definitions, std::span<const Yaml> entries) {
    for (const Yaml& entry : entries) definitions[entry.key] = definition(entry);
  }

  // A file overrides what it includes. Its rules count each time that it is included, the rest only once.
  void read_file(const Yaml& file, const Group& group, bool first_time = true) {
    if (const Yaml& version = file.at("version"); version.text() != std::to_string(kRecipeVersion)) {
      throw version.error(fmt::format("this is version {} of the language, and this program reads version {}",
                                      printable(version.text()), kRecipeVersion));
    }
    file.allow_only({"version",  "name",   "summary", "model_types", "include", "defaults", "let",
                     "indices",  "layers", "choices", "tensors",     "copies",  "refuse",   "leave_out",
                     "warnings", "notes",  "export",  "arguments",   "forward", "models",   "ambiguous",
                     "inexact",  "ask",    "renames", "libraries",   "rest"});
    read_members(file, group);
    if (first_time) read_sections(file);
  }

  void read_members(const Yaml& node, const Group& group) {
    for (const Yaml& name : node.items("include")) {
      const std::optional<std::string_view> text = builtin_file(name.text());
      if (!text) {
        throw name.error(fmt::format("there is no built-in file `{}`; {}", printable(name.text()),
                                     suggest(name.text(), builtin_names())));
      }
      require_at_most(++includes_, kMaxIncludes, "includes", name.where);
      read_file(parse_yaml(*text, name.text() + ".yaml"), group, included_.insert(name.text()).second);
    }
    for (const Yaml& entry : node.items("tensors")) {
      if (entry.find("tensors") != nullptr || entry.find("include") != nullptr) {
        read_group(entry, group);
      } else {
        read_rule(entry, group);
      }
    }
  }

  void read_group(const Yaml& node, Group group) {
    group.library != nullptr ? node.allow_only({"when", "hf", "path", "sizes", "tensors"})
                             : node.allow_only({"when", "hf", "maxtext", "sizes", "include", "tensors"});
    for (const Expression& condition : group.conditions) note_names(condition);
    for (const auto& [name, size] : group.sizes) note_names(size);
    group.conditions.push_back(formula(node.find("when")));
    if (const Yaml* hf = node.find("hf")) group.hf = name_in(group.hf, '.', *hf).source;
    if (const Yaml* path = node.find(group.path_key()))
      group.maxtext = name_in(group.maxtext, '/', *path).source;
    define(group.sizes, node.entries("sizes"));
    read_members(node, group);
  }

  void read_rule(const Yaml& node, const Group& group) {
    const bool is_maxtexts = group.library == nullptr;
    is_maxtexts ? node.allow_only({"when", "hf", "maxtext", "axes", "scale", "offset", "pad", "rows", "dtype",
                                   "collection", "gain"})
                : node.allow_only({"when", "hf", "path", "axes", "rows", "inputs_first"});
    require_at_most(++rules_, kMaxRules, "rules", node.where);
    for (const Expression& condition : group.conditions) note_names(condition);
    Rule rule{.where = node.where, .conditions = group.conditions};
    rule.conditions.push_back(formula(node.find("when")));
    for (const Yaml& name : node.at("hf").items()) rule.hf.push_back(name_in(group.hf, '.', name));
    const Yaml* collection = node.find("collection");
    std::string root = collection != nullptr ? collection->text() : "params";
    if (!rule.hf.empty() && rule.hf[0].mentions(kLayer)) root += "/{layer_path}";
    if (!group.maxtext.empty()) root += "/" + group.maxtext;
    for (const Yaml& path : node.at(group.path_key()).items())
      rule.maxtext.push_back(name_in(is_maxtexts ? root : group.maxtext, '/', path));

    const Yaml& axes = node.at("axes");
    rule.axes = parse_axes(axes.text(), axes.where);
    if (rule.axes.hf.size() != rule.hf.size() || rule.axes.maxtext.size() != rule.maxtext.size()) {
      throw axes.error(fmt::format("the axes are for {} and {} tensors, but `hf` has {} and `{}` has {}",
                                   rule.axes.hf.size(), rule.axes.maxtext.size(), rule.hf.size(),
                                   group.path_key(), rule.maxtext.size()));
    }
    for (const std::string& name : rule.axes.names) {
      const auto found = group.sizes.find(name);
      rule.sizes[name] =
          noted(found != group.sizes.end() ? found->second : parse_expression(name, axes.where));
    }
    rule.scale = formula(node.find("scale"));
    rule.offset = formula(node.find("offset"));
    rule.cuts = !is_maxtexts || node.find("rows") != nullptr;
    rule.pad = formula(node.find(rule.cuts ? "rows" : "pad"));
    if (is_maxtexts && rule.cuts &&
        (node.find("pad") != nullptr || rule.hf.size() != 1 || rule.axes.names.size() != 1))
      throw node.error("`rows` is for a single vector, and does not go with `pad`");
    if (const Yaml* flag = node.find("inputs_first")) rule.inputs_first = to_value(*flag).is_true();
    if (const Yaml* dtype = node.find("dtype")) read_dtype(*dtype, rule);
    if (const Yaml* gain = node.find("gain")) rule.gain = name_in(root, '/', *gain);
    (is_maxtexts ? recipe_.rules : group.library->rules).push_back(std::move(rule));
  }

  static void read_dtype(const Yaml& node, Rule& rule) {
    const std::vector<std::string> words = split(node.text(), ' ');
    if (is_among(node.text(), {"int32 -> float32", "int64 -> float32"})) rule.integers = find_dtype(words[0]);
    rule.dtype = find_dtype(rule.integers ? words.back() : node.text());
    if (!rule.dtype || !is_wide_float(*rule.dtype) || rule.dtype == DType::kFloat64)
      throw node.error(
          "`dtype` is bfloat16, float16 or float32, or `int64 -> float32` or `int32 -> float32`");
  }

  void read_copy(const Yaml& node) {
    node.allow_only({"when", "hf", "of", "say", "expected", "may_differ"});
    const Yaml* may_differ = node.find("may_differ");
    recipe_.copies.push_back({formula(node.find("when")), text(node.at("hf")), text(node.at("of")),
                              text(node.at("say")), formula(node.find("expected")),
                              may_differ != nullptr && to_value(*may_differ).is_true()});
  }

  void read_renaming(const Yaml& node) {
    node.allow_only({"when", "keys"});
    Renaming& renaming = recipe_.renamings.emplace_back(Renaming{formula(node.find("when")), {}});
    for (const Yaml& entry : node.at("keys").entries()) {
      require_at_most(++spellings_, kMaxSpellings, "forms, prefixes and renamed keys", entry.where);
      renaming.keys.emplace_back("." + entry.key + ".", "." + entry.text() + ".");
    }
  }

  void read_edits(std::vector<Edit>& edits, std::span<const Yaml> nodes) {
    for (const Yaml& edit : nodes) {
      edit.allow_only({"when", "text_only", "set", "say"});
      edits.push_back(
          {formula(edit.find("when")), formula(edit.find("text_only")), {}, text(edit.at("say"))});
      define(edits.back().set, edit.entries("set"));
    }
  }

  void read_library_rules(const Yaml& node) {
    if (const auto refusal = refusal_of([&] { std::ignore = library_named(node.key); }))
      throw node.error(refusal->problem());
    node.allow_only({"tensors", "computes"});
    LibraryRules& library = recipe_.libraries[node.key];
    read_members(node, {.library = &library});
    read_edits(library.computes, node.items("computes"));
  }

  void read_sections(const Yaml& file) {
    for (const Yaml& entry : file.entries("defaults")) recipe_.defaults[entry.key] = to_value(entry);
    for (const Yaml& entry : file.entries("let")) {
      if (std::ranges::count(kGivenVariables, entry.key) > 0) throw entry.error(entry.key + " is built in");
    }
    define(recipe_.let, file.entries("let"));
    define(recipe_.indices, file.entries("indices"));
    require_at_most(std::ssize(recipe_.indices), kMaxIndices, "indices", file.where);
    if (const Yaml* layers = file.find("layers")) read_layers(*layers);
    for (const Yaml& choice : file.entries("choices")) read_choice(choice);
    for (const Yaml& renaming : file.items("renames")) read_renaming(renaming);
    for (const Yaml& copy : file.items("copies")) read_copy(copy);
    for (const Yaml& rule : file.items("rest")) {
      recipe_.rest.push_back(read_rest_rule(
          rule, [&](const Yaml& node) { return formula(&node); },
          [&](const Yaml& node) { return text(node); }));
    }
    read_remarks(recipe_.refuse, file.items("refuse"));
    read_remarks(recipe_.leave_out, file.items("leave_out"));
    read_remarks(recipe_.ambiguous, file.items("ambiguous"));
    read_remarks(recipe_.inexact, file.items("inexact"));
    read_remarks(recipe_.ask, file.items("ask"));
    read_remarks(recipe_.warnings, file.items("warnings"));
    read_remarks(recipe_.notes, file.items("notes"));
    read_edits(recipe_.edits, file.items("export"));
    for (const Yaml& library : file.entries("libraries")) read_library_rules(library);
    for (const Yaml& entry : file.entries("arguments")) {
      auto& arguments = recipe_.arguments;
      auto found =
          std::ranges::find(arguments, entry.key, [](const auto& argument) { return argument.first; });
      // `model_name` goes first, where people write it.
      if (found == arguments.end())
        found = arguments.insert(entry.key == "model_name" ? arguments.begin() : found, {entry.key, {}});
      found->second = definition(entry);
    }
    read_forward(file.entries("forward"));
  }

  void read_forward(std::span<const Yaml> entries) {
    const std::vector<std::string> known(kForwardKeys.begin(), kForwardKeys.end());
    for (const Yaml& entry : entries) {
      if (std::ranges::count(known, entry.key) > 0) continue;
      throw entry.error(
          fmt::format("`forward` has no key `{}`; {}", printable(entry.key), suggest(entry.key, known)));
    }
    define(recipe_.forward, entries);
  }

  void read_layers(const Yaml& node) {
    recipe_.pattern = read_pattern(node, recipe_.pattern);
    for (const Yaml& entry : node.entries()) {
      if (const std::string name = plan_field(entry.key); !name.empty())
        recipe_.layers[name] = formula(&entry);
    }
  }

  void read_choice(const Yaml& node) {
    auto choice = std::ranges::find(recipe_.choices, node.key, &Choice::name);
    if (choice == recipe_.choices.end()) choice = recipe_.choices.insert(choice, {node.key, {}});
    for (const Yaml& entry : node.entries()) {
      spellings_ += 1 + std::ssize(entry.entries());
      require_at_most(spellings_, kMaxSpellings, "forms and prefixes in its choices", entry.where);
      std::erase_if(choice->forms, [&](const Choice::Form& form) { return form.name == entry.key; });
      Choice::Form& form = choice->forms.emplace_back(Choice::Form{entry.key, {}});
      for (const Yaml& prefix : entry.entries()) form.prefixes[prefix.key] = prefix.text();
    }
    if (choice->forms.empty()) throw node.error("a choice needs at least one form");
    recipe_.let.try_emplace(node.key, parse_template(choice->forms[0].name, node.where));
  }

  void read_remarks(std::vector<Remark>& remarks, std::span<const Yaml> nodes) {
    const bool about_tensors = &remarks == &recipe_.refuse || &remarks == &recipe_.leave_out;
    for (const Yaml& node : nodes) {
      about_tensors ? node.allow_only({"when", "hf", "maxtext", "say"}) : node.allow_only({"when", "say"});
      Remark& remark =
          remarks.emplace_back(Remark{.when = formula(node.find("when")), .say = text(node.at("say"))});
      for (const Yaml& pattern : node.items("hf")) remark.hf.push_back(text(pattern));
      for (const Yaml& pattern : node.items("maxtext")) remark.maxtext.push_back(text(pattern));
    }
  }

  void read_model(const Yaml& node) {
    require_at_most(std::ssize(recipe_.models) + 1, kMaxPresets, "models", node.where);
    Value config = to_value(node);
    if (const Yaml* like = node.kind == Yaml::Kind::kQuoted ? nullptr : node.find("like")) {
      if (!recipe_.models.contains(like->text()))
        throw like->error("`like` must name a model above this one");
      Value::Map fields = recipe_.models.at(like->text()).merged(config).map();
      fields.erase("like");
      config = std::move(fields);
    }
    recipe_.models[node.key] = config;
  }

  void check_names() const {
    std::vector<std::string> known(kGivenVariables.begin(), kGivenVariables.end());
    for (const Definitions* definitions : {&recipe_.let, &recipe_.indices}) {
      for (const auto& entry : *definitions) known.push_back(entry.first);
    }
    for (const RestRule& rule : recipe_.rest) append(known, variables_of(rule));
    std::ranges::sort(known);
    for (const auto& [name, where] : names_) {
      if (std::ranges::binary_search(known, name)) continue;
      throw advise(invalid("{}: `{}` is not defined; {}", where, name, suggest(name, known)), "",
                   fmt::format("define it under `let`, or write config.{0} for a field of config.json, or "
                               "'{0}' for a text",
                               name));
    }
  }

  void find_indices(Rule& rule) const {
    for (const auto& entry : recipe_.indices) {
      const std::string& index = entry.first;
      const auto has_index = [&](const Expression& name) { return name.mentions(index); };
      // The paths of a layer start with `layer_path`, which depends on the layer.
      const auto repeats = [&](const Expression& path) {
        return has_index(path) || (index == kLayer && path.mentions("layer_path"));
      };
      if (std::ranges::any_of(rule.maxtext, repeats)) {
        rule.repeats.push_back(index);
      } else if (std::ranges::any_of(rule.hf, has_index)) {
        const auto has_it_once = [&](const Expression& name) {
          return std::ranges::count_if(name.operands, has_index) == 1 &&
                 std::ranges::count(name.operands, index, &Expression::name) == 1;
        };
        if (!rule.stacks.empty() || !std::ranges::all_of(rule.hf, has_it_once)) {
          throw invalid("{}: a rule stacks over one index, which each of its `hf` names has once, as {{{}}}",
                        rule.where, index);
        }
        rule.stacks = index;
      }
    }
  }

  Recipe recipe_;
  std::int64_t rules_ = 0;
  std::int64_t terms_ = 0;
  std::int64_t includes_ = 0;
  std::int64_t spellings_ = 0;
  std::set<std::string> included_;
  std::map<std::string, std::string> names_;  // each variable that is used, and where
};

}  // namespace

Recipe parse_recipe(std::string_view text, const std::string& file) {
  return Loader().load(parse_yaml(text, file));
}

}  // namespace tensorferry
