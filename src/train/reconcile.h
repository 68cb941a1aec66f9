// Pairs the leaves of a checkpoint with those of a training state, and decides which may stay unpaired.
#pragma once
#include <map>
#include <optional>
#include <set>

#include "match/match.h"

namespace tensorferry {

// Holds, for each wanted leaf, the index of the matching leaf in the checkpoint.
using Partners = std::vector<std::optional<std::size_t>>;

// Groups the names of leaves by what happened to them.
using NamesByNote = std::map<std::string, std::vector<std::string>>;

struct Ledger {
  NamesByNote routine;
  NamesByNote notable;  // a part of the model or of the training state is not restored
};

// Matches by path, and then by the spellings of NNX, Linen and MaxText's trainers.
[[nodiscard]] Match match_state(const Tree& found, const Tree& wanted);

struct Leniency {
  bool partial = false;        // weights may be absent, and the checkpoint may have more
  bool weights_only = false;   // nothing beside the model is restored
  std::string how_to_ask;      // how the caller's API spells `partial`, for errors
  std::set<Path> new_factors;  // the target's LoRA factors, where the checkpoint is known to be only a base
};

// Pairs the leaves. Throws Error with one diagnosis if a shape differs or a required leaf is unpaired.
[[nodiscard]] Partners reconcile(const Tree& found, const Tree& wanted, const Leniency& leniency,
                                 Ledger& ledger);

}  // namespace tensorferry
