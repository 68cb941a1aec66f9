#include "format/peft/writer.h"

#include <fmt/format.h>

#include <charconv>
#include <cmath>

#include "format/peft/reader.h"
#include "view/views.h"

namespace tensorferry::lora {

double tidy(double value) {
  const std::string text = fmt::format("{:.15g}", value);
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value;
}

PeftFiles as_peft(const FactorMap& factors, std::int64_t rank, double alpha,
                  std::span<const std::string> others, bool has_tower, const PeftBase& base) {
  const auto number = [](double value) {
    return value == std::floor(value) && std::abs(value) < 1e15 ? Value(static_cast<std::int64_t>(value))
                                                                : Value(value);
  };
  std::set<std::string> taken_keys;
  for (const std::string& name : others) {
    if (name.ends_with(kWeight)) taken_keys.insert(last_key(name.substr(0, name.size() - kWeight.size())));
  }
  PeftFiles files;
  std::set<std::string> targets;
  Value::Map ranks;
  Value::Map alphas;
  for (const auto& [name, pair] : factors) {
    const std::string module = name.substr(0, name.size() - kWeight.size());
    files.tree.push_back(
        {{{fmt::format("{}{}.lora_A.weight", kPeftPrefix, module)}}, transpose(pair.columns, {{1, 0}})});
    files.tree.push_back({{{fmt::format("{}{}.lora_B.weight", kPeftPrefix, module)}}, pair.rows});
    // A short name would also match the modules of that name that have no factors.
    targets.insert(has_tower || taken_keys.contains(last_key(module)) ? module : last_key(module));
    if (pair.rank() == rank) continue;
    ranks[module] = pair.rank();
    alphas[module] = number(tidy(alpha / static_cast<double>(rank) * static_cast<double>(pair.rank())));
  }
  // With a task, AutoPeftModel would load the text model alone, whose modules have other names.
  const Value::Map owner{{"base_model_class", base.owner}, {"parent_library", "transformers"}};
  files.config = Value(Value::Map{{"peft_type", "LORA"},
                                  {"task_type", base.owner.empty() ? Value("CAUSAL_LM") : Value()},
                                  {"auto_mapping", base.owner.empty() ? Value() : Value(owner)},
                                  {"base_model_name_or_path", base.name.empty() ? Value() : Value(base.name)},
                                  {"revision", base.revision.empty() ? Value() : Value(base.revision)},
                                  {"r", rank},
                                  {"lora_alpha", number(alpha)},
                                  {"rank_pattern", ranks},
                                  {"alpha_pattern", alphas},
                                  {"use_rslora", false},
                                  {"lora_dropout", 0.0},
                                  {"bias", "none"},
                                  {"fan_in_fan_out", false},
                                  {"inference_mode", true},
                                  {"target_modules", Value::List(targets.begin(), targets.end())}})
                     .json(2) +
                 "\n";
  return files;
}

}  // namespace tensorferry::lora
