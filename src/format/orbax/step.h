// The files of an Orbax step that are outside its tree: its metadata, and the data iterator's state.
#pragma once
#include "format/sidecar.h"
#include "store/staging.h"

namespace tensorferry::orbax {

// `metadata` with MaxText's `scan_layers` set, if there is a layout and it has no such field.
[[nodiscard]] std::string with_layout(const std::string& metadata, std::optional<Layout> layout);
[[nodiscard]] std::optional<bool> states_scanned(const std::string& metadata);

// With no `item`, the step and the item are one folder. The iterator's files are recorded in `sidecar`.
void write_step(const StepContent& content, const std::string& item, Staging& staging,
                const std::string& prefix, Sidecar& sidecar);

[[nodiscard]] StepContent read_step(const Location& folder, const Sidecar& sidecar);

}  // namespace tensorferry::orbax
