// Proves a checkpoint by its logits: runs it in float32 on this machine's processors, a layer at a time.
#pragma once
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tensorferry/diff.h"
#include "tensorferry/options.h"

namespace tensorferry {

struct VerifyOptions {
  // One of these two.
  std::string logits;   // safetensors with `input_ids` and `logits`, or MaxText's golden JSON Lines
  std::string against;  // another checkpoint of the model

  std::vector<std::int64_t> ids;  // with `against`; by default 64 fixed ones from all over the vocabulary
  // With either, only those that are given decide. By default the limits follow the precision of both sides.
  std::optional<double> atol;
  std::optional<double> max_kl;
  std::string plot;        // an SVG file for the error by layer
  AdapterOptions adapter;  // for the checkpoint, not for `against`
  Selection selection;     // applies to the checkpoint, not to `against`
  ModelOptions model;
  Resources resources;
};

// How far the hidden state is off after a block: for the worst token, as a share of the state's length.
struct BlockError {
  std::optional<std::int64_t> layer;  // nothing for the embedding
  std::string block;                  // `embedding`, `attention`, `mlp`, `experts`, or `layer` for all of one
  double error = 0;
  double limit = 0;
};

struct VerifyReport {
  bool ok = false;
  std::string path;       // the item or model folder that was run
  std::string reference;  // what it was held against
  std::string family;
  std::int64_t tokens = 0;
  std::string precision;  // of the reference: float32, bfloat16 or float16
  std::string rounding;   // what the limits allow for beyond float32, or empty

  double max_abs = 0;               // NaN if a logit is
  double max_kl = 0;                // the largest of a token, from the reference to the checkpoint
  double top1 = 0;                  // the share of tokens with the same best successor
  double top5 = 0;                  // the share of the reference's five best that are among the checkpoint's
  std::optional<double> abs_limit;  // for max_abs, if that had a say
  std::optional<double> kl_limit;   // likewise for max_kl
  std::vector<double> max_abs_by_token;

  std::vector<BlockError> blocks;  // empty if the reference has no hidden states
  std::optional<std::int64_t> first_bad_layer;
  std::string first_bad_block;  // as in BlockError, or `head`; empty if none is known
  // With `against`: that block's tensors that differ by more than rounding.
  std::vector<Difference> differing;
  double seconds = 0;
  std::vector<std::string> notes;
};

// Throws Error if the checkpoint could not be run, or the reference is not one for it.
VerifyReport verify(const std::string& checkpoint, const VerifyOptions& options);

std::string to_json(const VerifyReport& report);

}  // namespace tensorferry
