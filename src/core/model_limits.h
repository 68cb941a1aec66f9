// A recipe and a config can come with a checkpoint, so what they may cost is bounded. docs/limits.md lists
// these.
#pragma once
#include "core/box.h"

namespace tensorferry {

inline constexpr std::int64_t kMaxConfigBytes = 4 * kMiB;

// These limit one recipe file. A YAML alias counts as all that it expands to.
inline constexpr std::int64_t kMaxRecipeBytes = 256 * kKiB;
inline constexpr std::int64_t kMaxRecipeEntries = 10'000;
inline constexpr std::int64_t kMaxRecipeNesting = 32;  // depth of the YAML, and of an expression's brackets
inline constexpr std::int64_t kMaxExpressionBytes = 1000;

// These limit a recipe with all that it includes. A group's terms count once for each of its members.
inline constexpr std::int64_t kMaxIncludes = 100;
inline constexpr std::int64_t kMaxRules = 2000;
inline constexpr std::int64_t kMaxTerms = 50'000;
inline constexpr std::int64_t kMaxIndices = 16;
inline constexpr std::int64_t kMaxSpellings = 100;  // the forms of all choices, and their prefixes
inline constexpr std::int64_t kMaxPresets = 200;
inline constexpr std::int64_t kMaxRulePieces = 64;
inline constexpr std::int64_t kMaxRuleAxes = 16;

// These limit a model.
inline constexpr std::int64_t kMaxLayers = 10'000;
inline constexpr std::int64_t kMaxModelTensors = 500'000;
inline constexpr std::int64_t kMaxAxisSize = std::int64_t{1} << 32;
inline constexpr std::int64_t kMaxWeightNameBytes = 512;
inline constexpr std::int64_t kMaxEvaluationSteps = 10'000'000;
inline constexpr std::int64_t kMaxEvaluationDepth = 200;

}  // namespace tensorferry
