// Works out which model a checkpoint holds, from its config, its record and the user's options.
#pragma once
#include "core/error.h"
#include "core/knowledge.h"
#include "format/hf/config.h"
#include "weights/record.h"

namespace tensorferry {

struct ResolvedModel {
  // kEdited is a config that a merge has changed.
  enum class Origin : std::uint8_t { kCarried, kEdited, kNamed, kPreset };

  BoundRecipe model;
  std::string config_text;
  Origin origin = Origin::kCarried;  // where the config came from
  ModelFiles files;                  // the checkpoint's, and those beside a config.json that was named
  std::string user_recipe;           // the text of a recipe that is not built in
  Value quantization;                // how the weights are quantized, which their own config knows best
  Allowances allow;
  std::string config_path;  // as --config gives it
  std::vector<std::string> notes;
};

// Says which config wins: the checkpoint's own, or the model name's. A config given by path overrides both.
enum class Prefer : std::uint8_t { kCarried, kNamed };

// Throws Error if there is no config, or no recipe for it. `edited` is a text that stands in for the
// config's.
[[nodiscard]] ResolvedModel require_model(const Checkpoint& checkpoint, const ModelOptions& options,
                                          Prefer prefer = Prefer::kCarried,
                                          const std::optional<std::string>& edited = {});

// Serves jobs that can do without a model. It throws Error only if `options` names a model that cannot be
// resolved, or the store fails.
[[nodiscard]] std::optional<ResolvedModel> model_if_known(const Checkpoint& checkpoint,
                                                          const ModelOptions& options,
                                                          const std::optional<std::string>& edited = {});

// Returns the folder that has the config at `path`, or nullopt if that is a file on its own.
[[nodiscard]] std::optional<Location> named_folder(const std::string& path);

// Returns the checkpoint whose config is at `path`, or nullopt if there is only a config.
[[nodiscard]] std::optional<Checkpoint> named_checkpoint(const std::string& path);

// Returns how the weights of `checkpoint` are quantized, which its own files know better than `config`.
[[nodiscard]] Value own_quantization(const Checkpoint& checkpoint, const Value& config);

// Returns whether `config` describes a model that computes what `model` does, as far as MaxText's arguments
// tell.
[[nodiscard]] bool computes_same(const BoundRecipe& model, const Value& config);

// Returns what is known of the files of `checkpoint`, to find the cause of an error.
[[nodiscard]] Evidence evidence_of(const Checkpoint& checkpoint);

// Returns how the layers of that model are arranged.
[[nodiscard]] std::optional<LayerPlan> plan_of(const std::optional<ResolvedModel>& resolved);

// Returns the error that there is no config, with the ways to supply one.
[[nodiscard]] Error no_config(const Checkpoint& checkpoint);
// Returns "cannot `verb` `checkpoint`: `error`".
[[nodiscard]] Error failure(std::string_view verb, const Location& checkpoint, const Error& error);
// Returns the result of `work`, and throws its Error as failure() words it.
template <class Work>
auto trying_to(std::string_view verb, const Location& checkpoint, const Work& work) {
  return naming(fmt::format("cannot {} {}", verb, checkpoint.shown()), work);
}

// Returns what is wrong with each file that is empty, a dangling link, a Git LFS pointer, or a config that
// cannot be parsed.
[[nodiscard]] std::vector<std::string> flaws_of(const ModelFiles& files);

}  // namespace tensorferry
