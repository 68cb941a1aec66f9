// A JSON value: a field of config.json, or what an expression of a recipe gives. Copies are cheap.
#pragma once
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace tensorferry {

class Value {
 public:
  using List = std::vector<Value>;
  using Map = std::map<std::string, Value, std::less<>>;

  Value() = default;
  Value(bool flag) : data_(flag) {}
  Value(std::int64_t integer) : data_(integer) {}
  Value(double number) : data_(number) {}
  Value(std::string text) : data_(std::move(text)) {}
  Value(const char* text) : data_(std::string(text)) {}
  Value(List list) : data_(std::make_shared<const List>(std::move(list))) {}
  Value(Map map) : data_(std::make_shared<const Map>(std::move(map))) {}

  [[nodiscard]] bool is_null() const { return data_.index() == 0; }
  [[nodiscard]] bool is_bool() const { return std::holds_alternative<bool>(data_); }
  // Follows Python: null, false, zero and whatever is empty are false.
  [[nodiscard]] bool is_true() const;

  // Each of these returns an empty result for a value of another kind. True and false count as the numbers 1
  // and 0.
  [[nodiscard]] std::optional<double> number() const;
  [[nodiscard]] std::optional<std::int64_t> integer() const;
  [[nodiscard]] const std::string* text() const { return std::get_if<std::string>(&data_); }
  [[nodiscard]] const List& list() const;
  [[nodiscard]] const Map& map() const;

  // Returns the value at `key`, or null unless this is a map with that key.
  [[nodiscard]] Value operator[](std::string_view key) const;

  // Returns this value overridden by `changes`. Nested maps are merged recursively.
  [[nodiscard]] Value merged(const Value& changes) const;

  // Returns the value as a name or a command line spells it: text without quotes, and 8.0 as 8.
  [[nodiscard]] std::string plain() const;
  // Returns JSON with sorted keys, on one line unless `indent` is given.
  [[nodiscard]] std::string json(int indent = -1) const;

  friend bool operator==(const Value& a, const Value& b);

 private:
  friend struct JsonBridge;
  std::variant<std::monostate, bool, std::int64_t, double, std::string, std::shared_ptr<const List>,
               std::shared_ptr<const Map>>
      data_;
};

// Throws Error, with the line, if `text` is not JSON.
[[nodiscard]] Value parse_json(std::string_view text);

// Returns the value of `null`, `true`, `false` or a number, as YAML spells them, or nullopt for any other
// text.
[[nodiscard]] std::optional<Value> parse_constant(std::string_view text);

}  // namespace tensorferry
