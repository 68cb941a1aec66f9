// One try at writing a conversion's output. It starts afresh or from the journal of an earlier try, has the
// units that are left written here or by a cluster, and builds the commit from their results.
#pragma once
#include "ops/convert/cluster.h"
#include "ops/convert/journal.h"

namespace tensorferry {

// Adds to the report's notes, and sets what was rounded. `plan` is for all units; `cluster` may be null.
void run_conversion(const Conversion& conversion, Plan plan, Cluster* cluster, const Journal::Pace& pace,
                    ConvertReport& report);

}  // namespace tensorferry
