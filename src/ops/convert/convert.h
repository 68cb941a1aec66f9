// convert() between any two stores, and on a cluster.
#pragma once
#include "ops/convert/cluster.h"
#include "ops/convert/journal.h"
#include "tensorferry/convert.h"

namespace tensorferry {

ConvertReport convert(const Location& source, const Location& destination, const ConvertOptions& options,
                      Cluster* cluster = nullptr, const Journal::Pace& pace = {});

}  // namespace tensorferry
