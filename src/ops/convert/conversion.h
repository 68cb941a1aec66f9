// A conversion that is planned but has written nothing. Every process that takes part in it, or resumes it,
// derives the same one.
#pragma once
#include "ops/convert/average.h"
#include "ops/convert/output.h"

namespace tensorferry {

// Everything that the output depends on. Each key is the phrase by which an error names that entry.
using Fingerprint = std::map<std::string, std::string>;

class Conversion {
 public:
  // `source` was opened with `options.selection`. `adapter` is as for translate().
  Conversion(OpenedSource source, const Location& given, const ConvertOptions& options,
             const Checkpoint* adapter = nullptr);
  Conversion(const Conversion&) = delete;

  [[nodiscard]] Writer& writer() const { return *output.writer; }
  [[nodiscard]] Fingerprint fingerprint() const;

  Destination destination;  // replaces nothing until the caller has checked the existing files

  ConvertOptions options;  // with the target and the scratch folder resolved
  Averaged averaged;
  Converted converted;
  Output output;
  bool can_resume = true;  // false if a later attempt could not tell whether it has the same source

 private:
  Location source_;
  bool is_orbax_source_;
};

// Returns a sentence that says how `now` differs from `before`, or an empty string if they agree.
[[nodiscard]] std::string difference(const Fingerprint& before, const Fingerprint& now);

// Returns whether the destination holds the conversion's tensors, bit for bit, and the accompanying files. It
// may read all of the source and the destination. --resume asks, since a conversion may be killed after its
// commit.
[[nodiscard]] bool is_finished(const Conversion& conversion);

}  // namespace tensorferry
