// Lists what a checkpoint holds.
#pragma once
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tensorferry/options.h"

namespace tensorferry {

struct InspectOptions {
  bool digest = false;  // read all data, and hash each tensor
  Selection selection;
  ModelOptions model;
  Resources resources;
  bool stats = false;  // read all data, and measure each tensor and layer
};

struct Statistics {
  double rms = 0;  // this and `max_abs` cover the finite values
  double max_abs = 0;
  std::int64_t zeros = 0;
  std::int64_t nan = 0;
  std::int64_t inf = 0;
  std::int64_t values = 0;
};

struct LayerStatistics : Statistics {
  std::int64_t layer = 0;
};

// Names and keys are as the file has them: escape them before they reach a terminal.
struct TensorInfo {
  std::string name;  // the keys joined with `/`
  std::vector<std::string> path;
  std::string dtype;  // NumPy's name
  std::vector<std::int64_t> shape;
  std::string sha256;      // the digest of the little-endian bytes in C order, if it was asked for
  std::string random_key;  // the PRNG implementation, if this is the data of a typed JAX key
  std::optional<Statistics> stats;
  std::vector<LayerStatistics> layers;  // the statistics of each layer that a scanned tensor holds
};

// A leaf that is not an array.
struct OtherLeaf {
  std::string name;
  std::vector<std::string> path;
  std::string kind;   // `string`, `None`, or an empty `dict`, `list` or `tuple`
  std::string value;  // the text of a string
};

// A LoRA adapter. A field is empty if the checkpoint does not record it.
struct AdapterInfo {
  std::string form;  // `peft`, `maxtext` or the name of another library
  std::int64_t rank = 0;
  std::optional<double> alpha;
  std::vector<std::string> targets;  // the last key of each module that has factors
  std::string quantize;              // how QLoRA quantized the base, or `none`
  std::string base;
  bool with_base = false;  // the checkpoint holds the base's weights too
};

struct InspectReport {
  std::string path;    // the item, model folder or file that was read
  std::string format;  // `orbax`, `hf`, `safetensors` or `tensorstore`
  std::optional<std::int64_t> step;
  std::string item;
  std::string family;
  std::optional<Layout> layout;
  std::optional<AdapterInfo> adapter;
  std::int64_t parameters = 0;  // the number of elements in all tensors
  std::int64_t bytes = 0;       // bytes of tensor data, before compression
  std::vector<TensorInfo> tensors;
  std::vector<OtherLeaf> other;
  std::vector<std::string> notes;
  std::vector<LayerStatistics> layers;  // the statistics of all weights of each layer of the decoder
};

// `checkpoint` is a run folder, a step, an item, a model folder or one file. Throws Error.
InspectReport inspect(const std::string& checkpoint, const InspectOptions& options = {});

std::string to_json(const InspectReport& report);

}  // namespace tensorferry
