// The view step of every operation: a checkpoint's tree under the names and layout that are wanted. No tensor
// data is read, but to make sure that a tied model's stored head repeats its embedding.
#pragma once
#include <optional>
#include <string>
#include <vector>

#include "format/checkpoint.h"
#include "tensorferry/convert.h"

namespace tensorferry {

struct Converted {
  Target to = Target::kMaxText;
  Tree tree;  // as it is to be stored
  std::optional<Layout> layout;
  std::string family;
  ModelFiles files;                   // to be carried as they are
  std::optional<std::string> config;  // the text of config.json, where it is not that of `files`
  std::string adapter_config;         // the text of adapter_config.json, for PEFT
  bool is_adapter = false;            // the tree is what `lora.lora_restore_path` loads
  Provenance provenance;
  std::vector<LeftOut> left_out;
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
  std::vector<std::string> maxtext_args;  // all but the paths of the weights and of the tokenizer

  // What the output keeps of the rest of an Orbax step. translate() leaves these empty.
  StepContent step;  // without the iterator, whose files are among `item_files`
  std::string item;  // the name of `tree`, if the output has other items
  std::vector<ItemTree> other_trees;
  ModelFiles item_files;  // to be copied, by their names in the step
};

// Uses `to`, `layout`, `dtype`, `params_only`, `multimodal`, `adapter` and `model` of the options. With the
// dtype float32, merged weights are not rounded. Throws Error, which starts with "cannot `verb`", if a tensor
// is missing, surplus or misshapen.
[[nodiscard]] Converted translate(Checkpoint source, const ConvertOptions& options,
                                  std::string_view verb = "convert");

// What can be told about a checkpoint. A tree that is no known model gives an empty result, not an error.
struct Identity {
  std::string family;
  std::optional<Layout> layout;
};
[[nodiscard]] Identity identify(const Checkpoint& checkpoint, const ModelOptions& model);

// Nothing for a tree that has no layers, or has them in no known way.
[[nodiscard]] std::optional<Layout> layout_of(const Tree& tree);

}  // namespace tensorferry
