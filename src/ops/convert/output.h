// Chooses the writer for a translated tree, and places the model's files around it.
#pragma once
#include "format/safetensors/quantizing_writer.h"
#include "ops/convert/translate.h"

namespace tensorferry {

// A format's writer, and the places of the files that accompany its tensors.
struct Output {
  std::unique_ptr<Writer> writer;
  Location tree;  // the item, model folder or file
  std::optional<std::string>
      files_prefix;         // the prefix of the model files in `tree`; nullopt if it cannot hold them
  std::string tree_prefix;  // the prefix of the files in `tree`, relative to the staging root
  safetensors::QuantizingWriter* quantizer = nullptr;  // it is `writer`, if the output has a scheme
};

[[nodiscard]] inline bool is_orbax(std::optional<Target> to) {
  return to == Target::kMaxText || to == Target::kOrbax || to == Target::kLibrary;
}

// Returns the `custom_metadata` of Orbax output, as JSON.
[[nodiscard]] std::string step_metadata(const Converted& converted);

// Moves the leaves that the format cannot hold to `converted.left_out`.
[[nodiscard]] Output make_output(Converted& converted, const Location& destination, bool is_file,
                                 const OrbaxOptions& options, std::optional<SchemePlan> scheme = {});

// Returns the key=value arguments with which stock MaxText loads `item`.
[[nodiscard]] std::vector<std::string> loading_arguments(const Converted& converted, const Location& item);

// Writes the files that go with the tensors. Returns the sidecar that lists them, for Writer::finish().
[[nodiscard]] Sidecar carry_files(const Converted& converted, const Output& output, Staging& staging);

}  // namespace tensorferry
