// Opens a checkpoint of any format as a tree of lazy tensors. Only metadata is read.
#pragma once
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/tree.h"
#include "store/store.h"
#include "tensorferry/options.h"

namespace tensorferry {

// config.json, the tokenizer and the like, by their names inside a model folder.
using ModelFiles = std::map<std::string, Location>;

// What a conversion records about the model, so that the way back needs no flags.
using Provenance = std::map<std::string, std::string>;

// The key in a provenance under which all parts of one save of a training run have the same value.
inline constexpr const char* kSaveId = "save_id";

// What an Orbax step holds beside its tree.
struct StepContent {
  std::string metadata = "{}";               // the caller's own, as a JSON object
  std::vector<std::string> iterator_states;  // of each process's data iterator, as JSON
};

struct Checkpoint {
  // kHuggingFace is safetensors with a config.json beside them.
  enum class Format { kSafetensors, kHuggingFace, kOrbax };

  Format format = Format::kSafetensors;
  Location location;  // the item, model folder or file that holds the tree
  std::optional<std::int64_t> step;
  std::string item;
  Tree tree;
  ModelFiles files;
  Provenance provenance;
  StepContent beside;
  bool has_checksums = false;       // all of it is as we wrote it
  std::optional<bool> scan_layers;  // as an Orbax step's metadata states it
  std::vector<std::string> notes;   // what a user should hear about the way it was opened
};

// `where` is a run folder, a step, an item, a model folder or one file.
[[nodiscard]] Checkpoint open_checkpoint(const Location& where, const Selection& selection = {});
[[nodiscard]] inline Checkpoint open_checkpoint(const std::string& url, const Selection& selection = {}) {
  return open_checkpoint(locate(url), selection);
}

// Also opens an Orbax checkpoint in a bucket that lacks its commit marker, for a caller that reads all of it.
[[nodiscard]] Checkpoint open_to_check(const Location& where, const Selection& selection);

// Whether `where` is a file, or a folder of safetensors files.
[[nodiscard]] bool holds_safetensors(const Location& where);

}  // namespace tensorferry
