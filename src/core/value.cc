#include "core/value.h"

#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"

namespace tensorferry {

struct JsonBridge {
  static constexpr int kMaxDepth = 64;

  static Value read(const nlohmann::json& json, int depth) {
    if (depth > kMaxDepth) throw invalid("it is nested more than {} levels deep", kMaxDepth);
    if (json.is_object()) {
      Value::Map map;
      for (const auto& item : json.items()) map.emplace(item.key(), read(item.value(), depth + 1));
      return map;
    }
    if (json.is_array()) {
      Value::List list;
      for (const nlohmann::json& item : json) list.push_back(read(item, depth + 1));
      return list;
    }
    if (json.is_string()) return json.get<std::string>();
    if (json.is_boolean()) return json.get<bool>();
    if (json.is_number_integer() && json.get<double>() < 0x1p63) return json.get<std::int64_t>();
    return json.is_number() ? Value(json.get<double>()) : Value();
  }

  static nlohmann::json write(const Value& value) { return std::visit(JsonBridge(), value.data_); }

  nlohmann::json operator()(std::monostate /*null*/) const { return nullptr; }
  nlohmann::json operator()(const auto& scalar) const { return scalar; }
  nlohmann::json operator()(const std::shared_ptr<const Value::List>& list) const {
    nlohmann::json array = nlohmann::json::array();
    for (const Value& item : *list) array.push_back(write(item));
    return array;
  }
  nlohmann::json operator()(const std::shared_ptr<const Value::Map>& map) const {
    nlohmann::json object = nlohmann::json::object();
    for (const auto& [key, item] : *map) object[key] = write(item);
    return object;
  }
};

bool Value::is_true() const {
  return number().value_or(0) != 0 || (text() != nullptr && !text()->empty()) || !list().empty() ||
         !map().empty();
}

std::optional<double> Value::number() const {
  if (const auto* flag = std::get_if<bool>(&data_)) return *flag ? 1 : 0;
  if (const auto* integer = std::get_if<std::int64_t>(&data_)) return static_cast<double>(*integer);
  if (const auto* number = std::get_if<double>(&data_)) return *number;
  return std::nullopt;
}

std::optional<std::int64_t> Value::integer() const {
  const std::optional<double> value = number();
  if (!value || *value != std::floor(*value) || std::abs(*value) > 0x1p53) return std::nullopt;
  return static_cast<std::int64_t>(*value);
}

const Value::List& Value::list() const {
  static const List kEmpty;
  const auto* list = std::get_if<std::shared_ptr<const List>>(&data_);
  return list != nullptr ? **list : kEmpty;
}

const Value::Map& Value::map() const {
  static const Map kEmpty;
  const auto* map = std::get_if<std::shared_ptr<const Map>>(&data_);
  return map != nullptr ? **map : kEmpty;
}

Value Value::operator[](std::string_view key) const {
  const auto found = map().find(key);
  return found != map().end() ? found->second : Value();
}

Value Value::merged(const Value& changes) const {
  if (map().empty() || changes.map().empty()) return changes;
  Map result = map();
  for (const auto& [key, change] : changes.map()) result[key] = result[key].merged(change);
  return result;
}

std::string Value::plain() const {
  if (text() != nullptr) return *text();
  if (const auto value = integer(); value && !is_bool()) return std::to_string(*value);
  if (list().empty()) return json();
  std::string items;
  for (const Value& item : list()) items += (items.empty() ? "[" : ",") + item.plain();
  return items + "]";
}

std::string Value::json(int indent) const { return dump_python_json(JsonBridge::write(*this), indent); }

bool operator==(const Value& a, const Value& b) {
  const auto is_nan = [](const Value& value) { return std::isnan(value.number().value_or(0)); };
  if (a.number() || b.number()) return a.number() == b.number() || (is_nan(a) && is_nan(b));
  if (a.text() != nullptr) return a.data_ == b.data_;
  return a.data_.index() == b.data_.index() && a.list() == b.list() && a.map() == b.map();
}

Value parse_json(std::string_view text) { return JsonBridge::read(parse_json(text, "it"), 0); }

std::optional<Value> parse_constant(std::string_view text) {
  if (text == "null" || text == "Null" || text == "NULL") return Value();
  if (text == "true" || text == "True" || text == "TRUE") return Value(true);
  if (text == "false" || text == "False" || text == "FALSE") return Value(false);
  const auto reads_all = [&](auto& number) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    return error == std::errc() && end == text.data() + text.size();
  };
  if (std::int64_t integer = 0; reads_all(integer)) return Value(integer);
  if (double number = 0; reads_all(number) && std::isfinite(number)) return Value(number);
  return std::nullopt;
}

}  // namespace tensorferry
