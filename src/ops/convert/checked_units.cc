#include "ops/convert/checked_units.h"

#include "core/text.h"
#include "kernel/values.h"

namespace tensorferry {

void require_finite(const std::string& name, const Tensor& tensor, Bytes values) {
  const Specials found = count_specials(values, tensor.dtype());
  // A single number may be a bound for clipping, which is infinite where there is none.
  if (found.nan == 0 && (found.inf == 0 || volume(tensor.shape()) == 1)) return;
  const bool may_overflow = found.nan == 0 && tensor.dtype() == DType::kFloat16;
  throw advise(invalid("{} holds {}{}, and a model with NaN or Inf in its weights is of no use",
                       printable(name), found.nan > 0 ? "NaN" : "Inf", may_overflow ? " as float16" : ""),
               {},
               fmt::format("`tensorferry check` of the source lists such tensors. {}, or add --allow nan",
                           may_overflow ? "Choose a wider --dtype" : "Take an earlier step"));
}

Bytes CheckedUnits::encode(std::int64_t number, MutableBytes buffer) {
  if (!conversion_.converted.must_be_finite || conversion_.options.model.allow.nan)
    return Subset::encode(number, buffer);
  for (const Segment& segment : unit(number).segments) {
    const Tensor& tensor = tensors()[segment.tensor];
    require_finite(conversion_.writer().names()[segment.tensor], tensor,
                   buffer.subspan(segment.offset, volume(segment.layout) * size_of(tensor.dtype())));
  }
  return Subset::encode(number, buffer);
}

}  // namespace tensorferry
