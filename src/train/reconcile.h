// Pairs the leaves of a checkpoint with those of a training state, and decides which may stay unpaired.
#pragma once
#include <map>
#include <optional>

#include "match/match.h"

namespace tensorferry {

// For each wanted leaf, the index of the leaf that was found for it.
using Partners = std::vector<std::optional<std::size_t>>;

// Names, by what became of them.
using Ledger = std::map<std::string, std::vector<std::string>>;

// Matches by path, and then by the spellings of NNX, Linen and MaxText's trainers.
[[nodiscard]] Match match_state(const Tree& found, const Tree& wanted);

struct Leniency {
  bool partial = false;       // weights may be absent, and the checkpoint may have more
  bool weights_only = false;  // nothing beside the model is restored
  std::string how_to_ask;     // for `partial`, in the caller's own terms
};

// Pairs them, and throws Error with one diagnosis if a shape differs, or a leaf is alone and may not be.
[[nodiscard]] Partners reconcile(const Tree& found, const Tree& wanted, const Leniency& leniency,
                                 Ledger& ledger);

}  // namespace tensorferry
