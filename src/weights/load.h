// A checkpoint understood as a model. Every command that interprets a checkpoint starts here.
//
//   Checkpoint  --resolve.h-->  ResolvedModel  --load_weights()-->  ModelWeights  --export.h-->  Converted
//
// A ResolvedModel says which model it is. load_weights() finds that model's weights in the checkpoint, with
// one importer for each Naming, and matches them against the tree that the recipe expects. The exporters take
// them to another naming by way of MaxText's flat form, so a new naming needs one importer and one exporter.
// The other libraries (recipe/libraries.h) share one of each, which go by way of Hugging Face's names: like
// those, they fold no constants, so their conversions are exact in any dtype.
#pragma once
#include "core/findings.h"
#include "match/match.h"
#include "weights/library_tree.h"
#include "weights/resolve.h"

namespace tensorferry {

// The ways in which commands differ on purpose.
struct LoadOptions {
  // Says whether the vision tower counts as part of the model. By default it does if the record says so.
  std::optional<bool> multimodal;
  // The dtype that the caller will cast to, so that dequantizing does not round before it.
  std::optional<DType> dtype;
  // The forms to prefer where Hugging Face's names show none, such as those of the other side of a diff.
  Forms choices;
  // For MaxText's names: the config is edited to match the weights, as for a truncated vocabulary.
  bool edits_config = false;
  // For MaxText's names: the recipe's `exporting` is true.
  bool is_export = false;
  // No tensor is refused or left out, since the caller keeps them all under their own names.
  bool keeps_all = false;
  // For MaxText's names: a choice that no record settles is measured, if the original weights are at hand.
  bool measures = false;
  const Checkpoint* original = nullptr;  // they may be these, or those beside the config
  Resources resources;
  // For an export that gets the rest of the model from its original: the config stays that of the whole
  // model, and the names take the forms of `choices`.
  bool gets_rest = false;
};

struct ModelWeights : ResolvedModel {
  Naming naming = Naming::kHuggingFace;
  const Library* library = nullptr;  // for Naming::kLibrary
  ConversionRecord record;
  std::vector<Mapping> mappings;  // between Hugging Face's names and the library's, or else MaxText's
  FlatTree found;                 // the weights under `naming`, dequantized, with each layer on its own
  Tree stored;                    // for MaxText's names: the same with their layers as stored
  std::string odd_wrapping;       // see Unwrapped
  Tree duplicates;                // the tensors that should only repeat one of `found`
  Match fit;  // `found` against expected(); `check` and `diff` report it, and the rest require it
  Findings findings;
  std::vector<std::string> config_edits;  // a note for each edit
  std::string maker;                      // see Checkpoint

  [[nodiscard]] Tree expected() const;
  // Returns the diagnosis of `fit`, which is not ok(), as an Error of the kind kMismatch.
  [[nodiscard]] Error misfit() const;
};

// Reads no tensor data, unless it `measures`. Under --allow mismatch, it leaves out the tensors and the
// mappings that have no counterpart. Throws Error if the recipe refuses the checkpoint, or its layers cannot
// be told apart.
[[nodiscard]] std::shared_ptr<const ModelWeights> load_weights(Checkpoint checkpoint, ResolvedModel resolved,
                                                               const LoadOptions& options = {});

// Changes the config of `resolved` to describe what `library` computed when it trained the weights that have
// this `record`, and returns a warning for each difference. Weights that a conversion wrote have none,
// and under --allow inexact the config stays as it is.
std::vector<std::string> follow_library(const Library& library, const ConversionRecord& record,
                                        ResolvedModel& resolved);

// Throws Error if the index lists a tensor that no shard holds, unless the model does without it.
void require_indexed(const Checkpoint& checkpoint);

// Returns one note for each reason in `left_out`. `side` names the checkpoint, where there are two.
[[nodiscard]] std::vector<std::string> not_compared(const std::vector<LeftOut>& left_out,
                                                    const std::string& side = "");

}  // namespace tensorferry
