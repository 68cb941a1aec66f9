// A LoRA adapter in PEFT's form, in MaxText's or in another library's. No tensor data is read.
//
// An Adapter holds the factors and their Settings (settings.h). convert.h converts it from one form to the
// other. merge.h adds it to a base model, as a view of each stored array (arrays.h), and fingerprint.h
// checks that the base is the one that it was trained on.
#pragma once

#include <set>

#include "core/tree.h"
#include "core/value.h"
#include "format/peft/reader.h"
#include "lora/settings.h"
#include "maxtext/wrapping.h"
#include "recipe/factors.h"
#include "tensorferry/inspect.h"
#include "tensorferry/options.h"
#include "weights/export.h"

namespace tensorferry::lora {

// The provenance key for the dtype from which QLoRA quantized the kernels. `base` means the weights' dtype.
inline constexpr const char* kKernelDType = "lora.kernel_dtype";

enum class Content : std::uint8_t { kNoAdapter, kPeft, kFactors, kFactorsAndBase };
[[nodiscard]] Content content_of(const Checkpoint& checkpoint);

// If a folder holds both a model and a PEFT adapter, this opens the adapter.
[[nodiscard]] Checkpoint open_adapter(const std::string& url);

struct Adapter {
  // Throws Error if `source` holds no adapter, or if the options contradict its record.
  Adapter(Checkpoint source, const AdapterOptions& options);

  // Returns MaxText's factors, keyed by their kernel's flat path, without the padding that an import added.
  [[nodiscard]] FactorMap flat_factors(const std::optional<LayerPlan>& plan, double alpha) const;
  // Returns a library's factors, keyed by the names that `mappings` give the Hugging Face weights. Throws
  // Error::Kind::kMismatch for one that fits none of them.
  [[nodiscard]] FactorMap library_factors(std::span<const Mapping> mappings) const;
  [[nodiscard]] bool is_maxtexts() const { return !peft && library == nullptr; }
  // Throws Error if MaxText's tree has weights that were trained with the factors but are not a complete
  // base.
  void require_only_factors() const;
  // Returns the LoRA rank. For a MaxText adapter it is read from the first `lora_a`.
  [[nodiscard]] std::int64_t rank() const;
  // Returns the dtype that QLoRA quantized from, or nullopt to use the base's.
  [[nodiscard]] std::optional<DType> kernel_dtype() const;

  Checkpoint checkpoint;
  Settings settings;
  std::optional<Peft> peft;
  const Library* library = nullptr;
  Path root;     // the keys above a library's model
  Tree factors;  // MaxText's, unwrapped and with their layers as stored, or a library's with plain paths
  std::vector<std::string> weights;  // the parameters beside them
  std::vector<LeftOut> left_out;     // the rest of MaxText's tree
};

// Returns nullopt if the checkpoint holds no adapter. If the adapter is unusable, `notes` gets the reason.
[[nodiscard]] std::optional<AdapterInfo> info_of(const Checkpoint& checkpoint,
                                                 std::vector<std::string>& notes);

// Returns why the factors are not a valid adapter for any model. It is empty if they are valid or absent.
[[nodiscard]] std::string flaw_of(const Checkpoint& checkpoint);

// Returns the key under which an import records the rank that a kernel's factors had before padding.
[[nodiscard]] std::string rank_key(const std::string& kernel);

// Opens the base that an adapter records. A name from a file is followed only to a folder on this machine.
[[nodiscard]] std::optional<Checkpoint> open_recorded_base(const Checkpoint& adapter,
                                                           const Settings& settings);

// Tells `resolved` that the weights have MaxText's names, and gives it the choices that the adapter was
// trained with, as far as its record, its base or the `original` weights tell them. Returns notes.
std::vector<std::string> settle_choices(const Adapter& adapter, ResolvedModel& resolved,
                                        const Checkpoint* original, const Resources& resources);

// Returns the model that `options` name, or else the model of the adapter's own config.json or of its
// recorded base. The model has the choices with which the adapter or that base was converted.
[[nodiscard]] ResolvedModel model_of(const Adapter& adapter, ModelOptions options);

// Returns the model's mappings under plain names. With `all_forms`, those of its other forms follow, such as
// fused experts.
[[nodiscard]] std::vector<Mapping> plain_mappings(const BoundRecipe& model, bool all_forms);
// Returns the mappings of `library` under plain Hugging Face names, with the tower's if the model has one.
[[nodiscard]] std::vector<Mapping> plain_mappings(BoundRecipe model, const Library& library);
[[nodiscard]] Shapes shapes_of(std::span<const Mapping> mappings);

// Moves all `factors` that the mappings cover, which have the names of `naming`, into the result.
[[nodiscard]] FactorMap map_all(std::span<const Mapping> mappings, Naming naming, FactorMap& factors);

// Throws Error::Kind::kMismatch unless each of MaxText's `factors` fits a kernel of the mappings.
void require_kernels(const FactorMap& factors, std::span<const Mapping> mappings);

// Throws Error if one of MaxText's `factors` depends on a choice of `model` that is open.
void require_settled(const FactorMap& factors, const BoundRecipe& model);

// Gives `prefix` the form under which transformers holds the modules, and PEFT names them. Their files may
// have another.
void choose_loaded_prefix(BoundRecipe& model);

}  // namespace tensorferry::lora
