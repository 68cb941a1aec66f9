// A conversion that is worked out and has touched nothing. Every process that takes part in it, or goes on
// with it, works out the same one.
#pragma once
#include "ops/convert/output.h"

namespace tensorferry {

// All that the output depends on, each under the words by which an error names it.
using Fingerprint = std::map<std::string, std::string>;

class Conversion {
 public:
  // `source` was opened with `options.selection`.
  Conversion(Checkpoint source, const Location& given, const ConvertOptions& options);
  Conversion(const Conversion&) = delete;

  [[nodiscard]] Writer& writer() const { return *output.writer; }
  [[nodiscard]] Fingerprint fingerprint() const;

  Destination destination;  // with nothing to replace, until the caller has judged what is there
  const std::optional<std::int64_t> step;  // of the source
  ConvertOptions options;                  // with the target and the scratch folder settled
  Converted converted;
  Output output;

 private:
  Location source_;
  bool is_orbax_source_;
};

// Nothing if they agree. Otherwise what is not in `now` as it was `before`, as a sentence.
[[nodiscard]] std::string difference(const Fingerprint& before, const Fingerprint& now);

}  // namespace tensorferry
