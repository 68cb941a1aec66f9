// What `inspect`, `check` and `diff` do differently for an adapter.
#pragma once
#include "ops/check/against.h"
#include "ops/diff/comparable.h"
#include "tensorferry/inspect.h"

namespace tensorferry::lora {

// Nothing if the checkpoint holds no adapter. Why one cannot be used goes into `notes`.
[[nodiscard]] std::optional<AdapterInfo> info_of(const Checkpoint& checkpoint,
                                                 std::vector<std::string>& notes);

// Why the factors do not make an adapter on any model; empty if they do, or if there are none.
[[nodiscard]] std::string flaw_of(const Checkpoint& checkpoint);

// Whether `adapter` fits `base`, or, with no base, the model that `model` names. With a `layout` it must also
// be in the form that `lora.lora_restore_path` loads.
[[nodiscard]] Verdict check_fit(const Checkpoint& adapter, const std::string& url,
                                std::optional<Checkpoint> base, std::optional<Layout> layout,
                                const ModelOptions& model);

// Brings two adapters to one form. Returns, as text leaves of each, the settings in which they differ.
[[nodiscard]] Comparable align(Checkpoint& a, Checkpoint& b, const ModelOptions& model);

}  // namespace tensorferry::lora
