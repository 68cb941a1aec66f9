// What every format's reader returns, and how the formats fit together.
//
// open_checkpoint() (any/open.h) picks a reader, which parses only metadata and returns a Checkpoint: a Tree
// of lazy tensors, the ModelFiles beside them (model_files.h) and a Provenance. A Writer (writer.h) is the
// Sink that writes a format, and records checksums and provenance in a Sidecar (sidecar.h). safetensors/
// holds the weights of hf/ and peft/. orbax/ stores zarr/ arrays in a key-value store (key_value.h), which is
// plain files or ocdbt/. All file access goes through store/.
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

// The facts that a conversion records about the model, so that converting back needs no flags.
using Provenance = std::map<std::string, std::string>;

// All parts of one save of a training run have the same value under this key of their provenance.
inline constexpr const char* kSaveId = "save_id";

// The states of a job's data iterators, as JSON. Each is read only when it is asked for.
struct IteratorStates {
  std::size_t count = 0;
  // Returns nullopt for a state that only other processes' local pieces have. Throws Error if it is damaged.
  std::function<std::optional<std::string>(std::size_t process)> read;
};

// Holds what an Orbax step holds beside its tree.
struct StepContent {
  std::string metadata = "{}";  // the caller's custom metadata, as a JSON object
  IteratorStates iterators;
  std::map<std::string, std::string> handlers;  // the Orbax class that saved each item, by the item's name
};

// The tree of one item of a step.
struct ItemTree {
  std::string name;
  Tree tree;
  Provenance provenance;
};

// A file's version from before anything of its checkpoint was read. Replacing or removing the checkpoint
// changes it.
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
  std::vector<std::string> other_items;  // the step's items that neither `tree` nor `step_content` holds
  std::vector<std::string> lost_items;   // those that the step declares and no longer has
  Tree tree;
  ModelFiles files;
  Provenance provenance;
  StepContent step_content;
  bool is_local = false;       // it comes from the local folders of a job's processes, and may lack chunks
  bool has_checksums = false;  // whether our checksums cover all of it
  std::optional<bool> scan_layers;  // as an Orbax step's metadata states it
  std::vector<std::string> notes;   // what the user should know about how it was opened

  Location step_folder;        // the step of an Orbax item; `location` if they are one folder
  bool is_whole_step = false;  // it was opened as a run or a step, and no item was chosen
  // These two hold files that the sidecar lists, and opening one verifies it.
  ModelFiles step_files;      // the files outside the item, by their names in the step
  ModelFiles editable_files;  // an export's config, tokenizer and the like, which a user may change
  std::vector<Witness> witnesses;
  std::vector<Location> nested_shards;  // the safetensors files that the index places in folders
  std::vector<std::string> unstored;    // the tensors that the index lists and no shard holds
  std::string maker;                    // the `format` in the safetensors metadata
  bool has_bare_arrays = false;         // its arrays are stored as Orbax's are, but with no Orbax metadata
};

// Calls `open`, which opens a checkpoint at or below `where` from a listing of its own. If that finds damage,
// calls it again until it succeeds or finds the same damage twice. Then makes sure that the checkpoint was
// neither replaced nor removed meanwhile, which is an Error of the kind kIo. `where` must not be in a
// snapshot.
[[nodiscard]] Checkpoint open_confirmed(const Location& where, const std::function<Checkpoint()>& open);

// Throws Error of the kind kIo unless each of the files is still as it was, in the store of `where`.
void require_unchanged(const Location& where, const std::vector<Witness>& witnesses);

}  // namespace tensorferry
