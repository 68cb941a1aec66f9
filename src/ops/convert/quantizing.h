// What a conversion with `--scheme` does besides writing its units.
#pragma once
#include "format/safetensors/quantizing_writer.h"
#include "tensorferry/convert.h"

namespace tensorferry {

// If the options have a scheme, this checks its name and makes the target Hugging Face.
void settle_scheme(ConvertOptions& options);

// Reads the weights whose global scales these units need, unless it has before. Most schemes have none.
void measure_for_units(safetensors::QuantizingWriter& writer, std::span<const std::int64_t> units,
                       Resources resources);

// Makes the report's counts those of the stored tensors.
void describe_stored(const safetensors::QuantizingWriter& writer, ConvertReport& report);

// Returns the weights that have changed most. All units must be written.
[[nodiscard]] std::vector<QuantizedWeight> largest_errors(const safetensors::QuantizingWriter& writer);

// Returns whether `found` has the tensors that `writer` would write, bit for bit.
[[nodiscard]] bool holds_quantized(const Tree& found, safetensors::QuantizingWriter& writer,
                                   const Resources& resources);

}  // namespace tensorferry
