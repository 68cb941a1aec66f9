// A LoRA adapter in PEFT's form or in MaxText's. No tensor data is read.
//
// An Adapter holds the factors and their Settings (settings.h). convert.h takes it from one form to the
// other. merge.h adds it to a base model, as a view of each stored array (arrays.h), and fingerprint.h makes
// sure that the base is the one that it was trained on.
#pragma once

#include "format/peft/reader.h"
#include "lora/settings.h"
#include "maxtext/wrapping.h"
#include "recipe/factors.h"
#include "tensorferry/inspect.h"
#include "weights/export.h"

namespace tensorferry::lora {

// In a provenance: the dtype in which QLoRA quantized the kernels, or `base` for that of the weights.
inline constexpr const char* kKernelDType = "lora.kernel_dtype";

enum class Content : std::uint8_t { kNoAdapter, kPeft, kFactors, kFactorsAndBase };
[[nodiscard]] Content content_of(const Checkpoint& checkpoint);

// Of a folder that holds a model and a PEFT adapter, this opens the adapter.
[[nodiscard]] Checkpoint open_adapter(const std::string& url);

struct Adapter {
  // Throws Error if `source` holds no adapter, or if the options contradict its record.
  Adapter(Checkpoint source, const AdapterOptions& options);

  // MaxText's factors by the flat path of their kernel, without what an import has padded them with.
  [[nodiscard]] FactorMap flat_factors(const std::optional<LayerPlan>& plan, double alpha) const;
  // Throws Error if MaxText's tree has weights that were trained beside the factors, and are no whole base.
  void require_only_factors() const;
  // Returns the LoRA rank. For a MaxText adapter it is read from the first `lora_a`.
  [[nodiscard]] std::int64_t rank() const;
  // Returns the dtype that QLoRA quantized from, or nothing to use the base's.
  [[nodiscard]] std::optional<DType> kernel_dtype() const;

  Checkpoint checkpoint;
  Settings settings;
  std::optional<Peft> peft;
  Tree factors;                      // MaxText's, unwrapped and with their layers as stored
  std::vector<std::string> weights;  // the parameters beside them
  std::vector<LeftOut> left_out;     // all else in MaxText's tree
};

// Returns nothing if the checkpoint holds no adapter. Why one cannot be used goes into `notes`.
[[nodiscard]] std::optional<AdapterInfo> info_of(const Checkpoint& checkpoint,
                                                 std::vector<std::string>& notes);

// Returns why the factors make no adapter on any model. It is empty if they do, or if there are none.
[[nodiscard]] std::string flaw_of(const Checkpoint& checkpoint);

// Where an import records the rank that a kernel's factors had before it padded them.
[[nodiscard]] std::string rank_key(const std::string& kernel);

// The model that `options` name, or else that of the adapter's own config.json or of the base that it
// records. It has the choices with which the adapter or that base was converted.
[[nodiscard]] ResolvedModel model_of(const Adapter& adapter, ModelOptions options);

// The model's rules under plain names. After its own come those of its other forms, such as fused experts.
[[nodiscard]] std::vector<Mapping> plain_mappings(const BoundRecipe& model, bool all_forms);
[[nodiscard]] Shapes shapes_of(std::span<const Mapping> mappings);

// Moves all `factors` that the mappings cover, which have the names of `naming`, into the result.
[[nodiscard]] FactorMap map_all(std::span<const Mapping> mappings, Naming naming, FactorMap& factors);

// Throws Error::Kind::kMismatch unless each of MaxText's `factors` fits a kernel of the mappings.
void require_kernels(const FactorMap& factors, std::span<const Mapping> mappings);

}  // namespace tensorferry::lora
