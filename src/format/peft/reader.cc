#include "format/peft/reader.h"

#include <algorithm>
#include <boost/algorithm/string/erase.hpp>
#include <cmath>

#include "core/knowledge.h"
#include "core/model_limits.h"
#include "core/text.h"
#include "format/hf/config.h"
#include "format/hf/wrappers.h"
#include "view/views.h"

namespace tensorferry::lora {
namespace {

constexpr std::string_view kWrapped = ".base_layer";

// Matches as PEFT matches a list of names: the full name, or its end from a dot.
bool ends_in(std::string_view name, std::string_view end) {
  return name.ends_with(end) && (name.size() == end.size() || name[name.size() - end.size() - 1] == '.');
}

bool ends_in_any(std::string_view name, const Value& ends) {
  return std::ranges::any_of(ends.list(), [&](const Value& end) { return ends_in(name, end.plain()); });
}

struct Pair {
  Tensor a;  // [rank, in]
  Tensor b;  // [out, rank]
  bool is_embedding = false;
  std::string name;  // the name of one of the two factors
};

// Returns the pairs of factors by module. Tensors that are not factors go to `others`.
std::map<std::string, Pair> pairs_of(const Tree& tree, Tree* others = nullptr) {
  std::map<std::string, Pair> pairs;
  for (const Leaf& leaf : tree) {
    const std::string name = join(leaf.path);
    if (!leaf.tensor || !is_wide_float(leaf.tensor.dtype()) || std::ssize(name) > kMaxWeightNameBytes)
      throw invalid("{} is no weight and no LoRA factor", printable(name.substr(0, kMaxWeightNameBytes)));
    const std::size_t at = name.rfind(".lora_");
    if (at == std::string::npos) {
      if (others != nullptr) others->push_back(leaf);
      continue;
    }
    // The adapter's own name may follow.
    const std::string kind = split(name.substr(at + 1), '.')[0];
    if (!is_among(kind, {"lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B"}) ||
        leaf.tensor.rank() != 2 || leaf.tensor.bytes() == 0) {
      throw invalid("{} is {}, which is no factor of a plain LoRA adapter", printable(name),
                    format_type(leaf.tensor.dtype(), leaf.tensor.shape()));
    }
    Pair& pair = pairs[name.substr(0, at)];
    Tensor& factor = kind.back() == 'A' ? pair.a : pair.b;
    if (factor) throw invalid("{} belongs to a second adapter of the same module", printable(name));
    factor = leaf.tensor;
    pair.is_embedding = kind.starts_with("lora_embedding");
    pair.name = name;
  }
  for (const auto& [module, pair] : pairs) {
    if (!pair.a || !pair.b)
      throw mismatch("{} has no lora_{} beside it", printable(pair.name), pair.a ? 'B' : 'A');
    if (pair.a.shape()[0] == pair.b.shape()[1]) continue;
    throw mismatch("the factors of {} differ in rank: lora_A is {} and lora_B is {}", printable(module),
                   format_shape(pair.a.shape()), format_shape(pair.b.shape()));
  }
  return pairs;
}

}  // namespace

// Finds the weight that each pair adapts, whether it is transposed, and the pair's scale.
class Peft::Resolver {
 public:
  Resolver(const Peft& peft, const BaseModel& base, double alpha)
      : peft_(peft), base_(base), shapes_(base.shapes), alpha_(alpha) {}

  Changes run() && {
    const bool has_recipe = base_.has_recipe;
    Tree others;
    const std::map<std::string, Pair> pairs = pairs_of(peft_.tensors_, &others);
    for (const Leaf& leaf : others) add_weight(leaf);
    for (const auto& [module, pair] : pairs) {
      if (!peft_.config_["target_parameters"].is_true()) require_transformed(module);
      add_pair(module, pair);
    }
    for (const auto& [name, members] : experts_) add_experts(name, members);
    require_saved_modules(others);
    // A square matrix does not show whether it is transposed, so it follows the others of its kind.
    std::array<std::set<bool>, 2> seen;
    for (const Found& found : found_) {
      if (found.fits != found.fits_flipped && !found.is_embedding)
        seen.at(found.is_stack()).insert(found.fits_flipped);
    }
    const bool flips = !has_recipe && (seen[0].contains(true) || peft_.config_["fan_in_fan_out"].is_true());
    for (const Found& found : found_) {
      bool is_flipped = found.is_embedding || (!found.is_stack() && flips);
      if (found.is_stack() && found.fits && found.fits_flipped) {
        if (seen[1].empty() && is_known("transposed_experts", base_.type)) seen[1].insert(true);
        if (seen[1].size() != 1)
          throw invalid("{} adapts square matrices of experts, and nothing tells which way round",
                        printable(found.source));
        is_flipped = *seen[1].begin();
      } else if (!found.is_embedding && (found.is_stack() || !has_recipe) &&
                 found.fits != found.fits_flipped) {
        is_flipped = found.fits_flipped;
      }
      if (!(is_flipped ? found.fits_flipped : found.fits)) throw misshapen(found);
      if (!changes_.factors.emplace(found.name, is_flipped ? found.factors.transposed() : found.factors)
               .second)
        throw invalid("{} adapts a weight that other factors adapt too", printable(found.source));
      if (found.is_embedding) changes_.embeddings.insert(found.name);
    }
    return std::move(changes_);
  }

 private:
  struct Found {
    std::string source;
    std::string name;
    Shape shape;
    Factors factors;  // as if the weight were [out, in]
    bool is_embedding = false;
    bool fits = false;
    bool fits_flipped = false;

    [[nodiscard]] bool is_stack() const { return shape.size() == 3; }
  };

  static Error misshapen(const Found& found) {
    return of_another_model("{} is of a change of [{}, {}], but the model's {} is {}",
                            printable(found.source), found.factors.rows.shape().end()[-2],
                            found.factors.columns.shape().end()[-2], printable(found.name),
                            format_shape(found.shape));
  }

  static Error unmatched(const std::string& source) {
    Error error = mismatch("the model has no weight for {}", printable(source));
    if (is_known("value_heads", source))
      return advise(error, "it has TRL's value head.", "leave that out with --drop 'v_head.*'");
    if (!is_known("task_heads", source)) return error;
    return advise(error, "the adapter was trained with a head for another task, such as classification.",
                  "load the base with that task's class, such as AutoModelForSequenceClassification with the "
                  "adapter's num_labels, save it, and merge into that folder");
  }

  // PEFT lists modules that a model may lack, and stores only one of two that are tied.
  void require_saved_modules(const Tree& saved) const {
    const Value modules = peft_.config_["modules_to_save"];
    for (const Value& module : saved.empty() ? modules.list() : Value::List()) {
      const auto is_its = [pattern = "*." + module.plain() + ".*"](const auto& weight) {
        return fits("." + weight.first, pattern);
      };
      if (std::ranges::any_of(shapes_, is_its))
        throw mismatch("its modules_to_save lists {}, and its file does not hold that",
                       printable(module.plain()));
    }
  }

  // PEFT would ignore factors in any other layer.
  void require_transformed(const std::string& module) const {
    const Value layers = peft_.config_["layers_to_transform"];
    if (layers.is_null() || layers == Value::List() || peft_.config_["target_modules"].text() != nullptr)
      return;
    for (const std::string& key : split(module, '.')) {
      const std::optional<std::int64_t> layer = parse_index(key);
      if (!layer) continue;
      const Value targets = peft_.config_["target_modules"];
      const auto names_it = [&](const Value& target) {
        return plain_name(target.plain()) == plain_name(module);
      };
      if (layers == Value(*layer) || std::ranges::count(layers.list(), Value(*layer)) > 0 ||
          std::ranges::any_of(targets.list(), names_it))
        return;
      throw invalid("it has factors for {}, and its layers_to_transform are {}", printable(module),
                    printable(layers.json()));
    }
  }

  void add_weight(const Leaf& leaf) {
    const std::string source = join(leaf.path);
    std::vector<std::string> keys = split(source, '.');
    const bool is_original = std::erase(keys, "original_module") + std::erase(keys, "base_layer") > 0;
    bool is_copy = std::erase(keys, "modules_to_save") > 0;
    if (is_copy) std::erase(keys, "default");
    std::string name;
    for (const std::string& key : keys) {
      is_copy = is_copy || (!is_original && ends_in_any(name, peft_.config_["modules_to_save"]));
      name += (name.empty() ? "" : ".") + key;
    }
    name = plain_name(name);
    if (!shapes_.contains(name)) throw unmatched(source);
    (is_copy ? changes_.trained : changes_.saved)[name] = leaf.tensor;
  }

  void add_pair(std::string module, const Pair& pair) {
    // Where several parameters of one module are adapted, each wraps the one before.
    while (module.ends_with(kWrapped)) module.resize(module.size() - kWrapped.size());
    const std::string weight = module + std::string(kWeight);
    if (shapes_.contains(plain_name(weight))) {
      const bool by_parameter = ends_in_any(weight, peft_.config_["target_parameters"]);
      return add(found_for(pair, weight), by_parameter ? weight : module);
    }
    for (const Value& target : peft_.config_["target_parameters"].list()) {
      const std::string parameter = module + "." + last_key(target.plain());
      if (!shapes_.contains(plain_name(parameter))) continue;
      if (Found found = found_for(pair, parameter); found.fits || found.fits_flipped)
        return add(found, parameter);
    }
    // Unsloth gives each of a stack's experts a module: `down_projs.3` for `down_proj`.
    const std::string list = module.substr(0, module.rfind('.'));
    const auto stack =
        list.ends_with('s') ? shapes_.find(plain_name(list.substr(0, list.size() - 1))) : shapes_.end();
    const std::optional<std::int64_t> number = parse_index(last_key(module));
    if (stack == shapes_.end() || stack->second.size() != 3 || !number || *number >= stack->second[0])
      throw unmatched(pair.name);
    Found member{.source = pair.name, .factors = {pair.b, transpose(pair.a, {{1, 0}})}, .fits = true};
    scale(member, module);
    experts_[stack->first].emplace(*number, std::move(member));
  }

  // Stacks the factors of single experts. Those that have none get zeros.
  void add_experts(const std::string& name, const std::map<std::int64_t, Found>& members) {
    Found found = members.begin()->second;
    const Factors first = found.factors;
    found.name = name;
    found.shape = shapes_.at(name);
    std::vector<Tensor> rows(found.shape[0], zeros(DType::kFloat32, first.rows.shape()));
    std::vector<Tensor> columns(found.shape[0], zeros(DType::kFloat32, first.columns.shape()));
    for (const auto& [number, member] : members) {
      const Factors& own = member.factors;
      if (own.rows.shape() != first.rows.shape() || own.columns.shape() != first.columns.shape() ||
          own.scale != first.scale)
        throw invalid("{} differs in shape or scale from {}, and the model holds them in one tensor",
                      printable(member.source), printable(found.source));
      rows[number] = cast(own.rows, DType::kFloat32);
      columns[number] = cast(own.columns, DType::kFloat32);
    }
    found.factors = {stack(rows, 0), stack(columns, 0), first.scale};
    const Shape change{found.shape[0], first.rows.shape()[0], first.columns.shape()[0]};
    found.fits = found.shape == change;
    found.fits_flipped = found.shape == Shape{change[0], change[2], change[1]};
    found_.push_back(std::move(found));
  }

  [[nodiscard]] Found found_for(const Pair& pair, const std::string& weight) const {
    Found found{pair.name, plain_name(weight), {}, {pair.b, transpose(pair.a, {{1, 0}})}, pair.is_embedding};
    // A resized embedding is saved along with its factors.
    const auto saved = changes_.saved.find(found.name);
    Shape matrix = found.shape =
        saved != changes_.saved.end() ? saved->second.shape() : shapes_.at(found.name);
    const std::int64_t out = pair.b.shape()[0];
    const std::int64_t in = pair.a.shape()[1];
    if (found.is_stack() && matrix[0] > 0 && pair.a.shape()[0] % matrix[0] == 0) {
      const std::int64_t experts = matrix[0];
      const std::int64_t rank = pair.a.shape()[0] / experts;
      found.factors = {peft_.config_.groups_by_expert(last_key(weight))
                           ? transpose(reshape(pair.b, {out, experts, rank}), {{1, 0, 2}})
                           : transpose(reshape(pair.b, {out, rank, experts}), {{2, 0, 1}}),
                       transpose(reshape(pair.a, {experts, rank, in}), {{0, 2, 1}})};
      matrix.erase(matrix.begin());
    }
    found.fits = matrix == Shape{out, in};
    found.fits_flipped = matrix == Shape{in, out};
    return found;
  }

  void add(Found found, const std::string& key) {
    scale(found, key);
    found_.push_back(std::move(found));
  }

  // `key` is what the patterns are matched against. They may have been written for its name with wrappers.
  void scale(Found& found, const std::string& key) const {
    const PeftConfig& config = peft_.config_;
    const std::string wrapped = peft_.wrapped_.contains(key) ? peft_.wrapped_.at(key) : key;
    const auto rank = static_cast<double>(found.factors.rank());
    const double stated = config.own_rank_of(key).value_or(
        config.own_rank_of(wrapped).value_or(config["r"].number().value_or(0)));
    if (stated != 0 && stated != rank && (found.fits || found.fits_flipped)) {
      throw mismatch("{} has the rank {}, but {} gives it {}", printable(found.source), rank,
                     kAdapterConfigFile, stated);
    }
    const double divisor = peft_.config_["use_rslora"].is_true() ? std::sqrt(rank) : rank;
    const double alpha = config.own_alpha_of(key).value_or(config.own_alpha_of(wrapped).value_or(alpha_));
    // Scales get divided by each other, so a module that is switched off has zeros for a factor instead.
    if (alpha == 0) found.factors.rows = zeros(found.factors.rows.dtype(), found.factors.rows.shape());
    found.factors.scale = (alpha == 0 ? alpha_ : alpha) / divisor;
  }

  const Peft& peft_;
  const BaseModel& base_;
  const Shapes& shapes_;
  double alpha_;
  std::vector<Found> found_;
  std::map<std::string, std::map<std::int64_t, Found>>
      experts_;  // by the stack's name and the expert's number
  Changes changes_;
};

std::string plain_name(std::string_view name) {
  std::string plain;
  for (const std::string& key : split(without_wrappers(name, true), '.')) {
    const bool wraps = is_among(key, {"model", "language_model", "thinker"}) ||
                       (key == "vision_model" && plain == "vision_tower.");
    if (!wraps) plain += key + ".";
  }
  return plain.substr(0, plain.size() - (plain.empty() ? 0 : 1));
}

std::optional<Location> config_file(const Checkpoint& checkpoint) {
  if (checkpoint.files.contains(kAdapterConfigFile)) return checkpoint.files.at(kAdapterConfigFile);
  const Location& where = checkpoint.location;
  if (!where.store) return std::nullopt;
  Location file = (where.is_folder() ? where : where.parent()) / kAdapterConfigFile;
  if (!file.is_file()) return std::nullopt;
  require_accepted(file);
  return file;
}

bool is_peft(const Checkpoint& checkpoint) {
  if (checkpoint.files.contains(kAdapterConfigFile)) return true;
  const bool has_factors = std::ranges::any_of(checkpoint.tree, [](const Leaf& leaf) {
    return leaf.path.size() == 1 && leaf.path[0].text.find(".lora_") != std::string::npos;
  });
  return has_factors && (checkpoint.format != Checkpoint::Format::kHuggingFace || config_file(checkpoint));
}

Peft::Peft(const Checkpoint& checkpoint) : tensors_(checkpoint.tree) {
  if (const std::optional<Location> file = config_file(checkpoint))
    config_ = PeftConfig(read_config(*file), file->shown());
  for (Leaf& leaf : tensors_) {
    const auto in_model = [](const std::string& saved) {
      const std::size_t at = saved.find(kPeftPrefix);
      return at == std::string::npos || !without_wrappers(saved, true).starts_with(kPeftPrefix)
                 ? saved
                 : saved.substr(at + kPeftPrefix.size());
    };
    const std::string saved = in_model(join(leaf.path));
    const std::string name = in_model(without_wrappers(join(leaf.path), true));
    leaf.path = {{name}};
    if (name != saved)
      wrapped_[name.substr(0, name.rfind(".lora_"))] = saved.substr(0, saved.rfind(".lora_"));
    if (rank_ == 0 && leaf.tensor && leaf.tensor.rank() == 2 && name.find(".lora_A") != std::string::npos)
      rank_ = leaf.tensor.shape()[0];
  }
  if (config_["r"].integer() > 0) rank_ = config_["r"].integer().value_or(0);
}

std::set<std::string> Peft::targets() const {
  std::set<std::string> targets;
  for (const Leaf& leaf : tensors_) {
    const std::string name = boost::erase_all_copy(leaf.path[0].text, kWrapped);
    if (const std::size_t at = name.rfind(".lora_"); at != std::string::npos)
      targets.insert(last_key(name.substr(0, at)));
  }
  return targets;
}

void Peft::require_pairs() const { pairs_of(tensors_); }

Changes Peft::changes(const BaseModel& base, double alpha) const {
  return Resolver(*this, base, alpha).run();
}

}  // namespace tensorferry::lora
