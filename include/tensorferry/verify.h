// Verifies a checkpoint by its logits: runs it in float32 on this machine's processors, a layer at a time.
#pragma once
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tensorferry/diff.h"
#include "tensorferry/options.h"

namespace tensorferry {

struct VerifyOptions {
  // Give exactly one of these two as the reference.
  std::string logits;   // safetensors with `input_ids` and `logits`, or MaxText's golden JSON Lines
  std::string against;  // another checkpoint of the model

  std::vector<std::int64_t> ids;  // the prompt for `against`; by default 64 fixed ids across the vocabulary
  // If either limit is given, only the given ones apply. By default the limits follow the precision of both
  // sides.
  std::optional<double> atol;
  std::optional<double> max_kl;
  std::string plot;        // an SVG file for the error by layer
  AdapterOptions adapter;  // applies to the checkpoint, not to `against`
  Selection selection;     // applies to the checkpoint, not to `against`
  ModelOptions model;
  Resources resources;
};

// The error of the hidden state after a block, for the worst token and relative to the state's norm.
struct BlockError {
  std::optional<std::int64_t> layer;  // nullopt for the embedding
  std::string block;  // `embedding`, `attention`, `mlp`, `experts`, `input`, or `layer` for an entire layer
  double error = 0;
  double limit = 0;
};

struct VerifyReport {
  bool ok = false;
  std::string path;       // the item or model folder that was run
  std::string reference;  // what it was compared with
  std::string family;
  std::int64_t tokens = 0;
  std::string precision;  // the reference's precision: float32, bfloat16 or float16
  std::string rounding;   // what the limits allow for beyond float32, or empty

  double max_abs = 0;  // the largest error of a logit; NaN if a logit is NaN
  double max_kl = 0;   // the largest KL divergence of a token, from the reference to the checkpoint
  double top1 = 0;     // the fraction of tokens with the same most likely next token
  double top5 = 0;     // the fraction of the reference's top five that are in the checkpoint's
  std::optional<double> abs_limit;  // the limit on max_abs, if one applied
  std::optional<double> kl_limit;   // the limit on max_kl, if one applied
  std::vector<double> max_abs_by_token;

  std::vector<BlockError> blocks;  // empty if the reference has no hidden states
  std::optional<std::int64_t> first_bad_layer;
  std::string first_bad_block;  // as in BlockError, or `head`; empty if none is known
  // With `against`, lists the first bad block's tensors that differ by more than rounding.
  std::vector<Difference> differing;
  double seconds = 0;
  std::vector<std::string> notes;
};

// Throws Error if the checkpoint could not be run, or the reference does not fit it.
VerifyReport verify(const std::string& checkpoint, const VerifyOptions& options);

std::string to_json(const VerifyReport& report);

}  // namespace tensorferry
