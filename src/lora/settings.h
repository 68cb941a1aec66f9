// What is known of an adapter beside its tensors. It is held as MaxText records it, in
// `custom_metadata.lora`: under the names of MaxText's flags, with a `base` entry. A field that is not known
// is absent.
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
  std::int64_t tile = 0;  // 0 for one scale along all of the input
};

class Settings {
 public:
  // Those of a step's metadata, or of the sidecar.
  explicit Settings(const Checkpoint& checkpoint);

  // Adds what the options supply. Throws Error where they contradict the record.
  void complete(const AdapterOptions& options);
  void set(const std::string& key, Value value) { fields_[key] = std::move(value); }
  [[nodiscard]] Value operator[](std::string_view key) const;

  [[nodiscard]] std::optional<double> alpha() const;
  // Throws Error, which asks for it, if nothing has told.
  [[nodiscard]] double required_alpha() const;
  // As --quantize takes it. Empty if nothing has told.
  [[nodiscard]] std::string quantize() const;
  [[nodiscard]] bool is_quantized() const;
  // Throws Error for a type or a calibration that is not known here.
  [[nodiscard]] std::optional<Quantization> quantization() const;
  [[nodiscard]] std::string base() const;

  [[nodiscard]] std::string json() const { return Value(fields_).json(); }
  // MaxText's `lora.*` flags.
  [[nodiscard]] std::vector<std::string> arguments() const;

 private:
  Value::Map fields_;
};

}  // namespace tensorferry::lora
