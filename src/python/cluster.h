// Lets a Python object be a Cluster, and a Python process a Worker.
#pragma once
#include "cli/arguments.h"
#include "python/bindings.h"

namespace tensorferry::python {

// `arguments` were parsed from `words`, which each worker parses again.
[[nodiscard]] std::shared_ptr<Cluster> cluster_for(const cli::Arguments& arguments,
                                                   const std::vector<std::string>& words);

void bind_cluster(nb::module_& module);

}  // namespace tensorferry::python
