// An adapter's settings. They are held as MaxText records them in `custom_metadata.lora`: under the names of
// MaxText's flags, with a `base` entry. An unknown field is absent.
#pragma once
#include <optional>
#include <string>
#include <vector>

#include "core/value.h"
#include "format/checkpoint.h"
#include "kernel/low_rank.h"

namespace tensorferry::lora {

// The key of the record in a step's metadata, and in a provenance.
inline constexpr const char* kRecord = "lora";

struct Quantization {
  QuantType type;
  std::int64_t tile = 0;  // 0 means one scale for the whole input axis
};

class Settings {
 public:
  // Reads the settings from the step's metadata, or from the sidecar.
  explicit Settings(const Checkpoint& checkpoint);

  // Adds what the options supply. Throws Error where they contradict the record.
  void complete(const AdapterOptions& options);
  void set(const std::string& key, Value value) { fields_[key] = std::move(value); }
  [[nodiscard]] Value operator[](std::string_view key) const;

  [[nodiscard]] std::optional<double> alpha() const;
  // Throws an Error that asks for alpha if it is unknown.
  [[nodiscard]] double required_alpha() const;
  // Returns the quantization as --quantize spells it, or an empty string if it is unknown.
  [[nodiscard]] std::string quantize() const;
  [[nodiscard]] bool is_quantized() const;
  // Throws Error for an unsupported type or calibration method.
  [[nodiscard]] std::optional<Quantization> quantization() const;
  [[nodiscard]] std::string base() const;

  [[nodiscard]] std::string json() const { return Value(fields_).json(); }
  // Returns MaxText's `lora.*` flags.
  [[nodiscard]] std::vector<std::string> arguments() const;

 private:
  Value::Map fields_;
};

}  // namespace tensorferry::lora
