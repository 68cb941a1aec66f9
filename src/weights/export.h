// Exports a model's weights under another naming. Tensor data is read only to check that a tied model's
// stored head equals its embedding. Each function throws Error unless the weights fit their model.
#pragma once
#include "weights/load.h"
#include "weights/resolve.h"

namespace tensorferry {

// A tree as it is to be stored, with all that goes beside it.
struct Converted : Findings {
  Target to = Target::kMaxText;
  const Library* library = nullptr;  // for Target::kLibrary
  Tree tree;
  std::optional<Layout> layout;
  std::string family;
  ModelFiles files;                              // to be carried as they are
  std::optional<std::string> config;             // the text of config.json, where it is not that of `files`
  std::optional<std::string> generation_config;  // the same for generation_config.json
  std::string adapter_config;                    // the text of adapter_config.json, for PEFT
  bool is_adapter = false;                       // the tree is what `lora.lora_restore_path` loads
  bool must_be_finite = false;  // the tree is a model to be used, so NaN and Inf stop the writing
  Provenance provenance;
  std::vector<std::string> maxtext_args;  // all but the paths of the weights and of the tokenizer

  // What the output keeps of the rest of an Orbax step. Only `convert` fills these.
  StepContent step;  // without the iterator, whose files are among `item_files`
  std::string item;  // the name of `tree`, if the output has other items
  std::vector<ItemTree> other_trees;
  ModelFiles item_files;  // to be copied, by their names in the step

  std::shared_ptr<const Checkpoint> original;  // the model that some of `tree` is taken from (original.h)
  std::shared_ptr<const Checkpoint> adapter;   // the one that --adapter has merged into `tree`
};

// Returns an output with no tree yet, which has the family, the files and the notes of `resolved`.
[[nodiscard]] Converted output_for(const ResolvedModel& resolved);

// Returns the weights in MaxText's flat form. `dtype` applies to weights with Hugging Face's names.
[[nodiscard]] Mapped flat_weights(const ModelWeights& weights, std::optional<DType> dtype,
                                  const Resources& resources);

// Works like flat_weights(), for weights that are known to fit.
[[nodiscard]] Mapped in_flat_form(const ModelWeights& weights, std::optional<DType> dtype);

// The weights have Hugging Face's names or a library's. The result is the tree that `load_parameters_path`
// takes.
[[nodiscard]] Converted export_maxtext(const ModelWeights& weights, Layout layout, std::optional<DType> dtype,
                                       const Resources& resources);

// The weights have MaxText's names or a library's, and were loaded with `is_export` and `edits_config`.
[[nodiscard]] Converted export_hf(const ModelWeights& weights, std::optional<DType> dtype);

// The weights have any naming, and were loaded as for export_hf(). The result has the library's plain paths
// (library_tree.h). `like` holds weights with such paths, whose shapes settle what the library leaves open.
[[nodiscard]] Converted export_library(const ModelWeights& weights, const Library& library,
                                       std::optional<DType> dtype, const Resources& resources,
                                       const Tree& like = {});

// Exports a checkpoint that has Hugging Face's names already, of any family. `out` has its config and its
// files, and gets its tree. Quantized weights stay so only if no dtype is given and transformers loads them.
void reexport_hf(Checkpoint source, const std::optional<ResolvedModel>& resolved,
                 const ConvertOptions& options, Converted& out);

// Throws Error unless the weights fit their model, and a tied head that is stored equals the embedding.
void require_fit(const ModelWeights& weights, const Resources& resources);

// Throws Error if a run's flags computed what its config cannot express, unless that is allowed.
void require_expressed(const ConversionRecord& record, const Allowances& allow);

// Gives `out` the arguments with which MaxText runs the model, and the recipe's warnings about them. Throws
// Error if they would compute another model, unless that is allowed.
void add_arguments(const ModelWeights& weights, Converted& out);

// Cuts off the rows that the `pad` of one of MaxText's rules adds, and returns them as left out.
std::vector<LeftOut> cut_padding(std::span<const Mapping> mappings, Tree& flat);

// Sets `out.config` to `config`, updated to describe dequantized weights of `dtype`, and removes the files
// that call them quantized. With no `dtype` the config keeps its own. `came_with` is the dtype
// of the weights that the config was found with. `text` is kept, byte for byte, if nothing changes.
void restate_config(const std::string& text, Value config, std::optional<DType> dtype,
                    std::optional<DType> came_with, Converted& out);

// Applies --dtype to a tree that keeps its names.
// Returns the dtype that --dtype names. Throws Error for one that it does not take.
[[nodiscard]] std::optional<DType> requested_dtype(const std::string& name);

// Casts the arrays of wide floats. It skips the scales of quantized weights, and the tensors whose dtype a
// built-in recipe or the recipe of `resolved` pins.
void cast_tree(Tree& tree, DType dtype, const std::optional<ResolvedModel>& resolved);

}  // namespace tensorferry
