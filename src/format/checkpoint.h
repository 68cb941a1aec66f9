// What every format's reader returns.
#pragma once
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/tree.h"
#include "format/model_files.h"
#include "store/store.h"
#include "tensorferry/options.h"

namespace tensorferry {

// What a conversion records about the model, so that the way back needs no flags.
using Provenance = std::map<std::string, std::string>;

// The key in a provenance under which all parts of one save of a training run have the same value.
inline constexpr const char* kSaveId = "save_id";

// What an Orbax step holds beside its tree.
struct StepContent {
  std::string metadata = "{}";                  // the caller's own, as a JSON object
  std::vector<std::string> iterator_states;     // of each process's data iterator, as JSON
  std::map<std::string, std::string> handlers;  // the Orbax class that saved each item, by the item's name
};

// The tree of one item of a step.
struct ItemTree {
  std::string name;
  Tree tree;
  Provenance provenance;
};

// A file as it was before anything of its checkpoint was read. It does not outlast a replacement or a removal
// of that checkpoint.
struct Witness {
  std::string path;
  std::uint64_t version = 0;
};

struct Checkpoint {
  // kHuggingFace is safetensors with a config.json beside them.
  enum class Format { kSafetensors, kHuggingFace, kOrbax };

  Format format = Format::kSafetensors;
  Location location;  // the item, model folder or file that holds the tree
  std::optional<std::int64_t> step;
  std::string item;
  std::vector<std::string> other_items;  // of its step, which `tree` and `beside` do not hold
  Tree tree;
  ModelFiles files;
  Provenance provenance;
  StepContent step_content;
  bool has_checksums = false;       // all of it is as we wrote it
  std::optional<bool> scan_layers;  // as an Orbax step's metadata states it
  std::vector<std::string> notes;   // what a user should hear about the way it was opened

  Location step_folder;        // of an Orbax item; `location` if they are one folder
  bool is_whole_step = false;  // it was opened as a run or a step, and no item was chosen
  // These two hold files that the sidecar lists, and opening one verifies it.
  ModelFiles step_files;      // those outside the item, by their names in the step
  ModelFiles editable_files;  // an export's config, tokenizer and the like, which a user may change
  std::vector<Witness> witnesses;
  std::vector<Location> nested_shards;  // the safetensors files that the index places in folders
};

// Calls `open`, which opens a checkpoint at or below `where` from a listing of its own. If that finds damage,
// calls it again until it succeeds or finds the same damage twice. Then makes sure that the checkpoint was
// neither replaced nor removed meanwhile, which is an Error of the kind kIo. `where` is in no snapshot.
[[nodiscard]] Checkpoint open_confirmed(const Location& where, const std::function<Checkpoint()>& open);

// Throws Error of the kind kIo unless each of the files is still as it was, in the store of `where`.
void require_unchanged(const Location& where, const std::vector<Witness>& witnesses);

}  // namespace tensorferry
