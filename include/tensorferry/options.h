// Options that several operations share. An empty string or a zero means "not given".
#pragma once
#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace tensorferry {

// Says whether MaxText's layers are stacked in one tensor for each weight, or kept apart.
enum class Layout { kScanned, kUnscanned };

// Says which tree to take from a run folder or a step. The default is the newest step, and the item that
// holds the weights.
struct Selection {
  std::optional<std::int64_t> step;
  std::string item;
  // The job takes all of a step's items, so it need not know which of them holds the weights.
  bool any_item = false;
};

// What an operation stops at unless the caller means it. These are the words of `--allow`.
struct Allowances {
  bool nan = false;       // NaN or Inf in a model's weights
  bool base = false;      // an adapter that was trained on other weights
  bool mismatch = false;  // tensors that are not those of the config, or a config that is not the run's
  bool inexact = false;   // a model that the output's format or MaxText cannot express
};

// Says which model a checkpoint holds, where the checkpoint itself does not.
struct ModelOptions {
  std::string config;  // a config.json, or its folder
  std::string model;   // a MaxText model name; with `config`, the sizes come from the config
  std::string recipe;  // a recipe file, used in place of the built-in ones
  Allowances allow;
  std::string tokenizer;  // a folder whose tokenizer and chat template replace the model's
};

// A LoRA adapter, and what its checkpoint may not have recorded.
struct AdapterOptions {
  std::string path;             // a PEFT folder or a MaxText adapter, to be merged into the weights
  std::optional<double> alpha;  // `lora_alpha`
  std::string quantize;         // TYPE[:TILE]: how QLoRA quantized the base, such as nf4:64
};

// Says what an operation may use, and how the caller watches it. None of it changes the result.
struct Resources {
  std::int64_t memory = 0;  // bytes; by default 256 MiB a thread, at most a quarter of the memory limit
  int threads = 0;          // by default one for each processor that the process may use
  std::string scratch;      // a local folder for temporary data
  // Is called with the bytes done and the total bytes, from any thread, one call at a time.
  std::function<void(std::int64_t, std::int64_t)> progress;
  // Set it from another thread or a signal handler to stop with Error::Kind::kCancelled.
  const std::atomic<bool>* cancel = nullptr;
};

}  // namespace tensorferry
