// Makes one attempt at writing a conversion's output. It starts afresh or from an earlier attempt's journal,
// writes the remaining units locally or on a cluster, and builds the commit from their results.
#pragma once
#include "ops/convert/cluster.h"
#include "ops/convert/journal.h"

namespace tensorferry {

// Adds to the report's notes, and sets what was rounded. `plan` is for all units; `cluster` may be null.
void run_conversion(const Conversion& conversion, Plan plan, Cluster* cluster, const Journal::Pace& pace,
                    ConvertReport& report);

}  // namespace tensorferry
