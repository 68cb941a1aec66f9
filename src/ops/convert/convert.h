// Converts between any two stores, locally or on a cluster.
//
// translate.h turns the source Checkpoint into a Converted tree, and adds the rest of an Orbax
// step. An Output (output.h) is the writer for that tree. A Conversion (conversion.h) holds both, and
// run_conversion() writes its units, itself or through a Cluster of Workers (cluster.h).
// Each unit yields a UnitResult, which the Journal (journal.h) records so that --resume can skip the unit.
//
// A LiveTree (live_tree.h) makes the source of a tree in memory, and HfWeights (hf_weights.h) reads the
// Converted tree into memory in place of a writer.
#pragma once
#include "ops/convert/cluster.h"
#include "ops/convert/journal.h"
#include "tensorferry/convert.h"

namespace tensorferry {

class LiveTree;

ConvertReport convert(const Location& source, const Location& destination, ConvertOptions options,
                      Cluster* cluster = nullptr, const Journal::Pace& pace = {});

// Converts a tree in memory, and returns the report as JSON. All its holders call this, and the first writes.
// `options` must not select a step or an item, nor ask to resume.
[[nodiscard]] std::string convert(LiveTree& source, const std::string& destination, ConvertOptions options);

// Makes one attempt at writing the output, afresh or from an earlier attempt's journal. Adds to the report's
// notes, and sets what was rounded. `plan` is for all units; `cluster` may be null.
void run_conversion(const Conversion& conversion, Plan plan, Cluster* cluster, const Journal::Pace& pace,
                    ConvertReport& report);

}  // namespace tensorferry
