#include "weights/prediction_count.h"

#include <fmt/format.h>

#include "core/knowledge.h"

namespace tensorferry {

Value recount_predictions(const Value& config, std::int64_t count,
                          const std::function<bool(std::int64_t, std::int64_t)>& is_wrong, Converted& out) {
  const Value fields = text_fields(config, {});
  Value::Map changes;
  for (const Value& field : known("prediction_counts")) {
    if (!is_wrong(fields[field.plain()].integer().value_or(count), count)) continue;
    changes[field.plain()] = count;
    out.notes.push_back(fmt::format("config.json now has {} {}, as the output does", field.plain(), count));
  }
  if (changes.empty()) return config;
  Value recounted = with_text_fields(config, changes);
  out.config = config_text(recounted);
  return recounted;
}

bool is_in_next_layer(const std::string& name, const BoundRecipe& model) {
  return fits(name, fmt::format("*layers.{}.*", model.plan().layers + model.predictions()));
}

}  // namespace tensorferry
