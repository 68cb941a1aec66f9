// Chooses the writer for a translated tree, and places the model's files around it.
#pragma once
#include "format/writer.h"
#include "ops/convert/translate.h"

namespace tensorferry {

// A format's writer, and where the things around its tensors go.
struct Output {
  std::unique_ptr<Writer> writer;
  Location tree;  // the item, model folder or file
  std::optional<std::string>
      files_prefix;         // of the model files, in `tree`; nothing if there is no place for them
  std::string tree_prefix;  // of the files in `tree`, below the staging root
};

[[nodiscard]] inline bool is_orbax(std::optional<Target> to) {
  return to == Target::kMaxText || to == Target::kOrbax;
}

// Returns the `custom_metadata` of Orbax output, as JSON.
[[nodiscard]] std::string step_metadata(const Converted& converted);

// Moves the leaves that the format cannot hold to `translation.left_out`.
[[nodiscard]] Output make_output(Converted& converted, const Location& destination, bool is_file,
                                 const OrbaxOptions& options);

// The key=value arguments with which stock MaxText loads `item`.
[[nodiscard]] std::vector<std::string> loading_arguments(const Converted& converted, const Location& item);

// Writes the files that go with the tensors. Returns the sidecar that lists them, for Writer::finish().
[[nodiscard]] Sidecar carry_files(const Converted& converted, const Output& output, Staging& staging);

}  // namespace tensorferry
