// Pairs the leaves of a checkpoint with those of a training state, and decides which may stay unpaired.
#pragma once
#include <map>
#include <optional>

#include "core/tree.h"

namespace tensorferry {

// For each wanted leaf, the index of the leaf that was found for it.
using Partners = std::vector<std::optional<std::size_t>>;

// Names, by what became of them.
using Ledger = std::map<std::string, std::vector<std::string>>;

// By the same path, or else by a common path that only one leaf on each side has.
[[nodiscard]] Partners pair_up(const Tree& found, const Tree& wanted);

struct Leniency {
  bool partial = false;       // weights may be absent, and the checkpoint may have more
  bool weights_only = false;  // nothing beside the model is restored
};

// Pairs them, and throws Error with one diagnosis if a shape differs, or a leaf is alone and may not be.
[[nodiscard]] Partners reconcile(const Tree& found, const Tree& wanted, Leniency leniency, Ledger& ledger);

}  // namespace tensorferry
