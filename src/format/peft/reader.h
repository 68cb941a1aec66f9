// Reads a PEFT adapter: which weight each of its tensors changes, and how.
//
// A Peft holds the adapter's tensors and its PeftConfig (config.h), and resolves them against a model's
// Shapes into Changes. writer.h goes the other way, from factors to PEFT's files.
#pragma once
#include <set>

#include "core/error.h"
#include "format/checkpoint.h"
#include "format/peft/config.h"
#include "view/merge.h"

namespace tensorferry::lora {

// PEFT's files put these before and after a module's name.
inline constexpr std::string_view kPeftPrefix = "base_model.model.";
inline constexpr std::string_view kWeight = ".weight";

[[nodiscard]] inline std::string last_key(const std::string& name) {
  return name.substr(name.rfind('.') + 1);
}

// These are plain names, as plain_name() returns them.
inline constexpr const char* kEmbedding = "embed_tokens.weight";
inline constexpr const char* kHead = "lm_head.weight";

// Returns a Hugging Face name without the keys that only wrap a model, which differ between its files, the
// classes that load it and the releases of transformers: `layers.0.mlp.up_proj.weight`.
[[nodiscard]] std::string plain_name(std::string_view name);

// Returns the error of an adapter that does not fit its model, which `check` reports as a mismatch and not as
// a failure.
template <class... Args>
[[nodiscard]] Error of_another_model(fmt::format_string<Args...> format, Args&&... args) {
  return advise(mismatch(format, std::forward<Args>(args)...), "the adapter was trained on another model.");
}

// Maps the plain names of a model's weights to their shapes.
using Shapes = std::unordered_map<std::string, Shape>;

// Says what an adapter does to a model. For a PEFT adapter the keys are plain names.
struct Changes {
  FactorMap factors;
  std::set<std::string> embeddings;  // the keys of `factors` that adapt embedding tables
  Tensors trained;                   // full weights that were trained as a separate copy
  Tensors saved;                     // full weights of the model itself, which stay tied if they were
};

// What an adapter is resolved against.
struct BaseModel {
  const Shapes& shapes;
  bool has_recipe = false;  // such a model stores no plain weight as [in, out], but any other may
  std::string type;         // the config's model_type
};

class Peft {
 public:
  // Reads the config. Throws Error for anything but plain LoRA.
  explicit Peft(const Checkpoint& checkpoint);

  [[nodiscard]] const Value& config() const { return config_.fields(); }
  // Returns the tensors under the names that they have in the model.
  [[nodiscard]] Tree& tensors() { return tensors_; }
  [[nodiscard]] std::int64_t rank() const { return rank_; }
  // Returns the last key of each adapted module.
  [[nodiscard]] std::set<std::string> targets() const;

  // Throws Error unless the factors come in pairs that agree in their rank.
  void require_pairs() const;
  // Returns what the adapter does to `base`. Throws Error::Kind::kMismatch for a tensor that the model has no
  // place for.
  [[nodiscard]] Changes changes(const BaseModel& base, double alpha) const;

 private:
  class Resolver;

  PeftConfig config_;
  Tree tensors_;
  std::map<std::string, std::string>
      wrapped_;  // the modules whose saved names have wrappers, with those names
  std::int64_t rank_ = 0;
};

// Returns the checkpoint's adapter_config.json, which is not among its `files` if a model's config.json lies
// beside it.
[[nodiscard]] std::optional<Location> config_file(const Checkpoint& checkpoint);

// Returns whether the checkpoint is a PEFT adapter of any kind.
[[nodiscard]] bool is_peft(const Checkpoint& checkpoint);

}  // namespace tensorferry::lora
