#include "format/peft/config.h"

#include <nlohmann/json.hpp>
#include <regex>
#include <set>

#include "core/error.h"
#include "core/model_limits.h"
#include "core/text.h"
#include "format/hf/config.h"
#include "lora/settings.h"

namespace tensorferry::lora {
namespace {

// Of `rank_pattern` and of `alpha_pattern`. Tools write one plain name for each module, and people write a
// few regular expressions.
constexpr std::int64_t kMaxPatterns = 20'000;
constexpr std::int64_t kMaxRegularExpressions = 256;

void require_plain_lora(const Value& config) {
  const char* const way_out = "merge it with PEFT's merge_and_unload, and convert the model that it saves";
  if (const Value type = config["peft_type"]; !type.is_null() && type != Value("LORA"))
    throw advise(invalid("its peft_type is {}, and only LORA is known", printable(type.plain())), "",
                 way_out);
  // Variants are switched on by such fields, also those that are newer than this list.
  for (const auto& [key, value] : config.map()) {
    const bool is_variant = key.starts_with("use_") || key.ends_with("_config") ||
                            is_among(key, {"lora_bias", "layer_replication", "alora_invocation_tokens",
                                           "trainable_token_indices"});
    const bool only_trains =
        is_among(key, {"use_rslora", "eva_config", "loftq_config", "corda_config", "astra_config",
                       "lora_ga_config", "velora_config", "megatron_config", "runtime_config"});
    if (!is_variant || only_trains || !value.is_true()) continue;
    throw advise(invalid("its config has {}{}, and then its change is more than the product of two factors",
                         printable(key), key == "use_dora" ? " (DoRA)" : ""),
                 "", way_out);
  }
  const Value start = config["init_lora_weights"];
  if (start.text() != nullptr && !is_among(*start.text(), {"gaussian", "eva", "orthogonal"})) {
    throw advise(
        invalid("its init_lora_weights is {}, which may change the base model too", printable(start.plain())),
        "", fmt::format("save it with PEFT's path_initial_model_for_weight_conversion, or {}", way_out));
  }
}

// The keys of the map `field` as the file orders them, which a Value does not remember.
std::vector<std::string> keys_in_order(const std::string& text, const std::string& field) {
  std::vector<std::string> keys;
  bool is_inside = false;
  using Event = nlohmann::json::parse_event_t;
  const auto hear = [&](int depth, Event event, const nlohmann::json& key) {
    if (event == Event::key && depth == 1 && (is_inside = key == field)) keys.clear();
    if (event == Event::key && depth == 2 && is_inside) keys.push_back(key);
    return false;
  };
  std::ignore = nlohmann::json::parse(text, hear, false);
  return keys;
}

// The states of its automaton: a counted repeat is written out.
double unrolled_size(std::string_view pattern) {
  auto size = static_cast<double>(pattern.size());
  for (const std::string& part : split(pattern, '}')) {
    if (part.find('{') == std::string::npos) continue;
    std::string counts = part.substr(part.rfind('{') + 1);
    if (counts.ends_with(',')) counts.pop_back();
    size *= static_cast<double>(parse_index(split(counts, ',').back()).value_or(kMaxWeightNameBytes)) + 1;
  }
  return size;
}

// Nothing for what std::regex would read otherwise than Python does, or would take too long over.
std::optional<std::regex> compile(const std::string& pattern) try {
  const auto has = [&](std::string_view part) { return pattern.find(part) != std::string::npos; };
  const auto lookahead = [&](std::size_t from) {
    return std::min(pattern.find("(?=", from), pattern.find("(?!", from));
  };
  const bool has_lookaheads =
      lookahead(0) != std::string::npos && lookahead(lookahead(0) + 1) != std::string::npos;
  if (has("\\A") || has("\\Z") || has("[]") || has("[^]") || has_lookaheads ||
      unrolled_size(pattern) > kMaxWeightNameBytes)
    return std::nullopt;
  auto syntax = std::regex::ECMAScript | std::regex::nosubs;
#ifdef __GLIBCXX__
  syntax |= std::regex_constants::__polynomial;
#endif
  return std::regex("(.*\\.)?(" + pattern + ")", syntax);
} catch (const std::regex_error&) {
  return std::nullopt;
}

}  // namespace

// A pattern fits a module's whole name, or its end from a dot. The first in the file counts.
class PeftConfig::Patterns {
 public:
  Patterns(const std::string& field, const Value& values, const std::string& text) {
    if (values.map().empty() || std::ssize(values.map()) > kMaxPatterns)
      throw invalid("its {} is no map of at most {} patterns", field, kMaxPatterns);
    std::int64_t compiled = 0;
    std::set<std::string> seen;
    for (const std::string& pattern : keys_in_order(text, field)) {
      if (!seen.insert(pattern).second) continue;
      const std::string shown = printable(pattern.substr(0, kMaxWeightNameBytes));
      if (!is_alpha(values[pattern]))
        throw invalid("its {} has no number of at most {:g} for {}", field, kMaxAlpha, shown);
      Entry& entry = entries_.emplace_back(Entry{.value = values[pattern].number().value_or(0)});
      entry.is_anchored = pattern.starts_with('^');
      entry.name = pattern.substr(entry.is_anchored ? 1 : 0);
      if (entry.name.find_first_of("\\^$|?*+()[]{}") == std::string::npos) continue;
      if (++compiled > kMaxRegularExpressions)
        throw invalid("its {} has more than {} regular expressions", field, kMaxRegularExpressions);
      entry.expression = compile(pattern);
      if (!entry.expression)
        throw invalid("its {} has {}, which is no regular expression that can be read here", field, shown);
    }
    if (entries_.empty()) throw invalid("its {} is not strict JSON", field);
  }

  [[nodiscard]] std::optional<double> value_for(const std::string& module) const {
    const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) { return entry.fits(module); });
    return found == entries_.end() ? std::nullopt : std::optional(found->value);
  }

 private:
  struct Entry {
    double value = 0;
    std::optional<std::regex> expression;
    std::string name;  // without one: a dot in it stands for any character
    bool is_anchored = false;

    [[nodiscard]] bool fits(const std::string& module) const {
      if (expression) return std::regex_match(module, *expression);
      const std::ptrdiff_t start = std::ssize(module) - std::ssize(name);
      if (start < 0 || (start > 0 && (is_anchored || module[start - 1] != '.'))) return false;
      return std::equal(name.begin(), name.end(), module.begin() + start,
                        [](char wanted, char found) { return wanted == '.' || wanted == found; });
    }
  };

  std::vector<Entry> entries_;
};

PeftConfig::PeftConfig(const std::string& text, const std::string& file) : fields_(parse_config(text, file)) {
  require_plain_lora(fields_);
  const auto patterns = [&](const std::string& field) {
    return fields_[field].is_true() ? std::make_shared<const Patterns>(field, fields_[field], text) : nullptr;
  };
  ranks_ = patterns("rank_pattern");
  alphas_ = patterns("alpha_pattern");
}

double PeftConfig::rank_of(const std::string& module) const {
  const double usual = fields_["r"].number().value_or(0);
  return ranks_ ? ranks_->value_for(module).value_or(usual) : usual;
}

std::optional<double> PeftConfig::own_alpha_of(const std::string& module) const {
  return alphas_ ? alphas_->value_for(module) : std::nullopt;
}

}  // namespace tensorferry::lora
