// Works out which model a checkpoint holds, and records it for the way back.
#pragma once
#include <map>
#include <optional>
#include <string>

#include "format/checkpoint.h"
#include "format/hf/config.h"
#include "recipe/bound_recipe.h"
#include "tensorferry/error.h"

namespace tensorferry {

struct ResolvedModel {
  BoundRecipe model;
  std::string config_text;
  bool config_is_carried = false;  // it is the checkpoint's own config.json
  ModelFiles files;                // the checkpoint's, and those beside a config.json that was named
  std::string user_recipe;         // the text of a recipe that is not built in
  Value quantization;              // how the checkpoint's weights are packed, which its own config knows best
  std::vector<std::string> notes;
};

// Which of two configs counts: the checkpoint's own, or that of the model name. One that is named by its path
// outranks both.
enum class Prefer : std::uint8_t { kCarried, kNamed };

// Throws Error if there is no config, or no recipe for it. `edited` is a text that stands in for the
// config's.
[[nodiscard]] ResolvedModel require_model(const Checkpoint& checkpoint, const ModelOptions& options,
                                          Prefer prefer = Prefer::kCarried,
                                          const std::optional<std::string>& edited = {});

// For jobs that can do without a model: it throws Error only if `options` names one that cannot be had, or
// the store fails.
[[nodiscard]] std::optional<ResolvedModel> model_if_known(const Checkpoint& checkpoint,
                                                          const ModelOptions& options,
                                                          const std::optional<std::string>& edited = {});

// Says that there is no config, and how to supply one.
[[nodiscard]] Error no_config(const Checkpoint& checkpoint);
// "cannot `verb` `checkpoint`: `error`", with only such advice as that operation can follow.
[[nodiscard]] Error failure(std::string_view verb, const Location& checkpoint, const Error& error);

[[nodiscard]] std::string read_config(const Location& file);

// What is wrong with each file that is empty, a dangling link, a Git LFS pointer, or a config that cannot be
// parsed.
[[nodiscard]] std::vector<std::string> flaws_of(const ModelFiles& files);

// What a conversion knew, and the tree does not show.
struct ConversionRecord {
  std::string family;
  std::string user_recipe;
  std::map<std::string, std::string> choices;
  bool multimodal = false;
  bool complete = false;       // no weight of the source was left out
  bool had_copies = false;     // the source held the recipe's `copies`
  bool rounded = false;        // the weights may be coarser than the original's, even in the same dtype
  std::optional<DType> dtype;  // of the weights that config.json came with
  std::map<std::string, DType> odd_dtypes;

  [[nodiscard]] static ConversionRecord read(const Provenance& provenance);
  [[nodiscard]] Provenance write() const;
};

}  // namespace tensorferry
