// Converts between any two stores, locally or on a cluster.
//
// translate.h turns the source Checkpoint into a Converted tree, and adds the rest of an Orbax
// step. An Output (output.h) is the writer for that tree. A Conversion (conversion.h) holds both, and
// run_conversion() writes its units, itself or through a Cluster of Workers (cluster.h).
// Each unit yields a UnitResult, which the Journal (journal.h) records so that --resume can skip the unit.
#pragma once
#include "ops/convert/cluster.h"
#include "ops/convert/journal.h"
#include "tensorferry/convert.h"

namespace tensorferry {

ConvertReport convert(const Location& source, const Location& destination, ConvertOptions options,
                      Cluster* cluster = nullptr, const Journal::Pace& pace = {});

// Makes one attempt at writing the output, afresh or from an earlier attempt's journal. Adds to the report's
// notes, and sets what was rounded. `plan` is for all units; `cluster` may be null.
void run_conversion(const Conversion& conversion, Plan plan, Cluster* cluster, const Journal::Pace& pace,
                    ConvertReport& report);

}  // namespace tensorferry
