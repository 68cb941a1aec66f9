// Converts a checkpoint to another format, naming, layer layout or dtype.
#pragma once
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tensorferry/options.h"

namespace tensorferry {

// kOrbax and kSafetensors keep the tree as it is; the others rename and rearrange the weights.
// kLibrary is the own form of the library that the options name, such as `tunix`.
enum class Target { kMaxText, kHuggingFace, kOrbax, kSafetensors, kPeft, kLibrary };

// kPlanes compresses each byte position of the elements separately, which suits floating-point weights.
// kAuto is kPlanes in a bucket, where bytes are time, and kNone anywhere else.
enum class Compression { kNone, kZstd, kPlanes, kAuto };

// Says how Orbax output is stored. Every form has a checksum on each chunk that stock Orbax verifies.
struct OrbaxOptions {
  Compression compression = Compression::kAuto;
  int zarr = 3;
  bool ocdbt = true;

  friend bool operator==(const OrbaxOptions&, const OrbaxOptions&) = default;
};

struct ConvertOptions {
  // The output format. By default Hugging Face goes to MaxText, and MaxText to Hugging Face. With `layout`,
  // `params_only` or other `orbax` options, MaxText stays MaxText.
  std::optional<Target> to;
  std::optional<Layout> layout;  // by default scanned, or as it is if the source has MaxText's names
  std::string dtype;             // bfloat16, float16 or float32; by default nothing is rounded
  bool params_only = false;      // drop all but the weights of a training state
  bool multimodal = false;       // carry the vision tower too
  bool dry_run = false;          // check and plan, but write nothing
  bool overwrite = false;        // replace a checkpoint that is at the destination
  bool resume = false;           // continue an unfinished conversion to the destination, if there is one
  OrbaxOptions orbax;
  AdapterOptions adapter;
  Selection selection;
  ModelOptions model;
  Resources resources;
  std::vector<std::string> drop;  // patterns of the tensors to leave out, in which * stands for any text
  std::string library;            // for Target::kLibrary: one of those that `--to` takes
  std::string scheme;             // how to quantize a Hugging Face model, such as FP8_BLOCK
  std::string average;            // the steps of a run whose mean is converted: `STEP,STEP,...` or `last:N`
  std::int64_t vocab_size = 0;    // the rows that the embedding and the head are grown or cut to
  bool text_only = false;         // export the text model alone, with no tower and nothing from the original
};

// A leaf of the source that the output does not hold.
struct LeftOut {
  std::string name;
  std::string reason;
};

// An output tensor from which some of the source's values cannot be recovered.
struct Rounded {
  std::string name;
  std::int64_t values = 0;      // how many values cannot be recovered
  std::int64_t overflowed = 0;  // how many of them were finite and became infinite
  std::int64_t total = 0;
};

// A stored tensor that is read more than once, because all that it feeds does not fit in memory.
struct Detour {
  std::string name;
  double passes = 1;         // how many times it is read
  bool via_scratch = false;  // it is read once, into the scratch folder
};

// A weight that a scheme has quantized.
struct QuantizedWeight {
  std::string name;
  double relative_error = 0;  // the L2 norm of the change, over that of the weight
};

struct ConvertReport {
  std::string source;       // the folder or file that was read, with its step and item
  std::string destination;  // for MaxText, the item that `load_parameters_path` takes
  Target to = Target::kMaxText;
  std::optional<Layout> layout;
  std::string family;
  bool dry_run = false;
  std::int64_t tensors = 0;
  std::int64_t bytes = 0;          // bytes of tensor data, before compression
  std::int64_t memory_bytes = 0;   // the peak size of the buffers
  std::int64_t scratch_bytes = 0;  // the peak size of the scratch folder
  double seconds = 0;
  std::vector<Detour> detours;
  std::vector<Rounded> rounded;  // empty in a dry run, which reads no values
  std::vector<LeftOut> left_out;
  std::vector<std::string> notes;         // what was found or adapted
  std::vector<std::string> warnings;      // what the user must know before using the output
  std::vector<std::string> maxtext_args;  // key=value; they make MaxText run the output
  std::vector<std::string> files;  // the model files that the output holds, such as config.json; sorted
  std::string dtype;               // the dtype of most of the values
  std::string library;             // for Target::kLibrary
  std::string original;            // the model that gave an export the tensors which the source never held
  std::string scheme;
  std::vector<QuantizedWeight> largest_errors;  // the largest first; empty in a dry run
  std::vector<std::int64_t> averaged;           // the steps whose mean the output is
};

// The entire plan is checked before the first byte is written. When this returns, the output is synced to the
// disk. When it throws Error, the destination is as it was; only if the last sync or the removal of the old
// output failed does it hold the complete new output.
ConvertReport convert(const std::string& source, const std::string& destination,
                      const ConvertOptions& options = {});

std::string to_json(const ConvertReport& report);

}  // namespace tensorferry
