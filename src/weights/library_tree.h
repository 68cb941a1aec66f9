// Finds a library's model in a tree, in whichever form the library stored it, and gives a model such a form.
//
// A weight's plain path is the one that a recipe's rules give it: nothing is above the model or below the
// weight, and each layer is on its own. A LoRA factor has its weight's path with `_lora_a` or `_lora_b`.
#pragma once
#include <optional>

#include "core/findings.h"
#include "core/tree.h"
#include "recipe/libraries.h"

namespace tensorferry {

struct LibraryTree : Findings {
  // Says what one leaf of the stored tree holds of the model.
  struct Slot {
    std::size_t leaf;
    std::vector<std::string> names;  // its plain path, or one for each layer of a stack
    bool is_stack = false;
    bool is_factor = false;
  };

  const Library* library = nullptr;
  Path root;                    // the keys above the model
  bool has_usual_root = false;  // those keys only wrap it, and do not tell it from another model of a state
  Tree weights;
  Tree factors;
  bool has_own_factors = false;  // see Library::own_factors
  std::vector<Slot> slots;

  [[nodiscard]] bool has_tower() const;
};

// Returns the library whose weights or factors `tree` holds, or null.
[[nodiscard]] const Library* library_of(const Tree& tree);

// Returns nullopt if `tree` holds no library's model, and throws Error if it holds several. Every leaf that
// is no part of the model is left out.
[[nodiscard]] std::optional<LibraryTree> unwrap_library(const Tree& tree);

// Removes the vision tower from a tree of plain paths, and returns it as left out.
std::vector<LeftOut> leave_out_tower(Tree& plain, const Library& library);

// Returns weights and factors with plain paths as the library's own loader takes them.
[[nodiscard]] Tree wrap_library(Tree plain, const Library& library);

// Gives the leaves of `plain` the paths and the stacks that they have in `target`, which `form` describes.
// One that has no place there gets a path inside the target's model.
[[nodiscard]] Tree in_form_of(const Tree& plain, const Tree& target, const LibraryTree& form);

}  // namespace tensorferry
