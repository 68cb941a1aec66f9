// The libraries besides MaxText whose own models have names in the recipes, as recipes/libraries.yaml
// describes them. A recipe has each family's rules for a library, and a Library says how it stores any tree.
#pragma once
#include <string>
#include <vector>

namespace tensorferry {

struct Library {
  // A run of keys in a plain path, and what a stored path has in its place.
  struct Spelling {
    std::string plain;
    std::string stored;
  };

  std::string name;   // as --to and the recipes spell it
  std::string title;  // as a sentence spells it

  std::vector<std::string> marks;          // the plain paths by which its trees are recognised
  std::vector<std::string> adapter_marks;  // those that count only in a tree with nothing but their factors
  std::vector<std::string> tower;          // patterns for the plain paths of a vision tower
  std::vector<std::string> lists;          // the keys of lists, whose members Linen spells as `layers_0`
  std::vector<Spelling> spellings;
  // The names of the library's own LoRA factors, without the final `a` or `b`. Their scale is 1.
  std::vector<Spelling> own_factors;
  // With `n` stacks, index `i` of the one at `stack_stem` + `k` is the layer `layer_stem` + (i * n + k).
  std::string stack_stem;
  std::string layer_stem;

  // These say how a checkpoint is written. Each may be empty.
  std::string item;            // the item of step 0 that holds the tree
  std::string root;            // the key above the weights
  std::string box;             // the key below each weight
  bool joins_modules = false;  // all keys of a path but the last are one key
};

[[nodiscard]] const std::vector<Library>& libraries();

// Throws an Error that suggests near matches if there is no such library.
[[nodiscard]] const Library& library_named(const std::string& name);

}  // namespace tensorferry
