// Converts the arguments that all saves take.
#pragma once
#include "python/bindings.h"
#include "train/save.h"

namespace tensorferry::python {

// `channel` is None for a process on its own.
[[nodiscard]] std::shared_ptr<ProcessGroup> group_from(nb::handle channel);

[[nodiscard]] OrbaxOptions orbax_options(const std::optional<std::string>& compress, int zarr, bool ocdbt);

// `files` has bytes by name.
[[nodiscard]] FileContents file_contents(const nb::dict& files);

}  // namespace tensorferry::python
