// Some units of a conversion, which are scanned for NaN and Inf while their values are in the processor's
// cache.
#pragma once

#include "engine/subset.h"
#include "ops/convert/conversion.h"

namespace tensorferry {

// Throws Error if `values`, which are some of those of `tensor`, include NaN or Inf.
void require_finite(const std::string& name, const Tensor& tensor, Bytes values);

class CheckedUnits final : public Subset {
 public:
  CheckedUnits(const Conversion& conversion, std::vector<std::int64_t> numbers)
      : Subset(conversion.writer(), std::move(numbers)), conversion_(conversion) {}

  // Throws Error at the first such value, if the output must be finite.
  Bytes encode(std::int64_t number, MutableBytes buffer) override;

 private:
  const Conversion& conversion_;
};

}  // namespace tensorferry
