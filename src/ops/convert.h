// convert() between any two stores.
#pragma once
#include "store/store.h"
#include "tensorferry/convert.h"

namespace tensorferry {

ConvertReport convert(const Location& source, const Location& destination, const ConvertOptions& options);

}  // namespace tensorferry
