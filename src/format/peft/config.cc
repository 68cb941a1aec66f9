#include "format/peft/config.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <boost/algorithm/string/replace.hpp>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/knowledge.h"
#include "core/model_limits.h"
#include "core/text.h"
#include "format/hf/config.h"

namespace tensorferry::lora {
namespace {

// These limit each of `rank_pattern` and `alpha_pattern`. Tools write one plain name for each module, and
// people write a few regular expressions.
constexpr std::int64_t kMaxPatterns = 20'000;
constexpr std::int64_t kMaxRegularExpressions = 256;
constexpr std::uint32_t kMaxMatchSteps = 100'000;

void require_plain_lora(const Value& config) {
  const char* const way_out = "merge it with PEFT's merge_and_unload, and convert the model that it saves";
  if (const Value type = config["peft_type"]; !type.is_null() && type != Value("LORA"))
    throw advise(invalid("its peft_type is {}, and only LORA is known", printable(type.plain())), "",
                 way_out);
  for (const auto& [key, value] : config.map()) {
    // A zero may be a factor, where false, null and what is empty only switch something off.
    const bool is_set = value.is_true() || (value.number() && !value.is_bool());
    if (!is_set || is_known("adapter_fields", key)) continue;
    throw advise(
        invalid("its config has {}{}, which may make its change more than the product of two factors",
                printable(key), key == "use_dora" ? " (DoRA)" : ""),
        "",
        fmt::format("{}; or, if the field has no effect on that, remove it from adapter_config.json",
                    way_out));
  }
  const Value start = config["init_lora_weights"];
  if (start.text() != nullptr && !is_among(*start.text(), {"gaussian", "eva", "orthogonal"})) {
    throw advise(
        invalid("its init_lora_weights is {}, which may change the base model too", printable(start.plain())),
        "", fmt::format("save it with PEFT's path_initial_model_for_weight_conversion, or {}", way_out));
  }
}

// Returns the keys of the map `field` as the file orders them, which a Value does not remember.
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

}  // namespace

// One pattern, matched as PEFT does with Python's `re`. Only Python reads `{,3}` as a repeat.
class Regex {
 public:
  explicit Regex(const std::string& pattern) {
    const std::string before_repeat = pattern.substr(0, pattern.rfind("{,") + 1);
    if (pattern.find("[:") != std::string::npos ||
        std::ranges::count(before_repeat, '[') > std::ranges::count(before_repeat, ']'))
      throw invalid("it has `[:` or `{{,` in a character class, which only Python reads as plain characters");
    const std::string text = "(.*\\.)?(" + boost::replace_all_copy(pattern, "{,", "{0,") + ")$";
    int problem = 0;
    PCRE2_SIZE offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                              PCRE2_ANCHORED | PCRE2_ALT_BSUX | PCRE2_UTF, &problem, &offset, nullptr),
                pcre2_code_free);
    if (!code_) throw invalid("it is no regular expression: {}", message_of(problem));
  }

  [[nodiscard]] bool matches(const std::string& name) const {
    const std::shared_ptr<pcre2_match_context> context(pcre2_match_context_create(nullptr),
                                                       pcre2_match_context_free);
    const std::shared_ptr<pcre2_match_data> data(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    pcre2_set_match_limit(context.get(), kMaxMatchSteps);
    const auto* subject = reinterpret_cast<PCRE2_SPTR>(name.data());
    int result = pcre2_match(code_.get(), subject, name.size(), 0, 0, data.get(), context.get());
    // Where backtracking takes exponential time, the automaton does not. It knows no back references.
    if (std::array<int, 1000> states{}; result == PCRE2_ERROR_MATCHLIMIT)
      result = pcre2_dfa_match(code_.get(), subject, name.size(), 0, 0, data.get(), context.get(),
                               states.data(), states.size());
    if (result < PCRE2_ERROR_NOMATCH)
      throw invalid("it cannot be tried on {}: {}", printable(name), message_of(result));
    return result >= 0;
  }

 private:
  static std::string message_of(int code) {
    std::array<char, 256> text{};
    pcre2_get_error_message(code, reinterpret_cast<PCRE2_UCHAR*>(text.data()), text.size());
    return text.data();
  }

  std::shared_ptr<pcre2_code> code_;
};

// A pattern matches a module's full name, or its end from a dot. The first match in the file counts.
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
      entry.name = fmt::format("its {} has {}", field, shown);
      if (const auto refusal = refusal_of([&] { entry.expression.emplace(pattern); }))
        throw about(entry.name, *refusal);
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
    std::optional<Regex> expression;
    std::string name;  // the pattern, where a dot matches any character; with `expression`, a text for errors
    bool is_anchored = false;

    [[nodiscard]] bool fits(const std::string& module) const try {
      if (expression) return expression->matches(module);
      const std::ptrdiff_t start = std::ssize(module) - std::ssize(name);
      if (start < 0 || (start > 0 && (is_anchored || module[start - 1] != '.'))) return false;
      return std::equal(name.begin(), name.end(), module.begin() + start,
                        [](char wanted, char found) { return wanted == '.' || wanted == found; });
    } catch (const Error& error) {
      throw about(name, error);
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

std::optional<double> PeftConfig::own_rank_of(const std::string& module) const {
  return ranks_ ? ranks_->value_for(module) : std::nullopt;
}

bool PeftConfig::groups_by_expert(const std::string& parameter) const {
  constexpr const char* kLayout = "lora_B_layout";
  constexpr const char* kRecord = "unsloth_fused_expert_lora";
  const Value mapping = fields_["auto_mapping"];
  const Value record = fields_[kRecord].is_null() ? mapping[kRecord] : fields_[kRecord];
  if (const Value first = record["lora_A_layout"]; !first.is_null() && first != "grouped_by_expert")
    throw invalid("its lora_A_layout is {}, and only grouped_by_expert is known", printable(first.plain()));
  for (const Value& layout :
       {record["parameters"][parameter][kLayout], record[kLayout], fields_[kLayout], mapping[kLayout]}) {
    if (layout == "grouped_by_expert" || layout == "rank_major") return layout == "grouped_by_expert";
    if (!layout.is_null())
      throw invalid("its {} is {}, and only rank_major and grouped_by_expert are known", kLayout,
                    printable(layout.plain()));
  }
  if (!mapping["unsloth_fixed"].is_true() && !fields_["unsloth_fixed"].is_true()) return false;
  throw advise(
      invalid("Unsloth saved it with no {}, and has ordered the factors of fused experts in two ways",
              kLayout),
      "",
      "add \"lora_B_layout\": \"grouped_by_expert\" to adapter_config.json if Unsloth's own expert kernels "
      "trained it before September 2026, and \"rank_major\" otherwise");
}

std::optional<double> PeftConfig::own_alpha_of(const std::string& module) const {
  return alphas_ ? alphas_->value_for(module) : std::nullopt;
}

}  // namespace tensorferry::lora
