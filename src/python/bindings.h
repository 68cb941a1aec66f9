// What the parts of the extension share. They only adapt: behaviour lives in the library.
#pragma once
#include <nanobind/nanobind.h>

#include <memory>

#include "cli/arguments.h"
#include "format/checkpoint.h"

namespace tensorferry::python {

namespace nb = nanobind;

// A tree that Python describes leaf by leaf: with shards for a save, and without for a target.
struct TreeBuilder {
  Tree tree;
};

// Returns the Error with the fields of a Python exception, or nothing if that is no tensorferry.Error.
[[nodiscard]] std::optional<Error> error_from(const nb::python_error& raised);

// Keeps a Python object alive, and may be dropped on any thread.
[[nodiscard]] std::shared_ptr<nb::object> keep(nb::object object);

// Returns what classify() says of each leaf, in the words of _core.pyi.
[[nodiscard]] nb::list use_names(const Tree& tree);

[[nodiscard]] nb::tuple path_tuple(const Path& path);
[[nodiscard]] nb::tuple shape_tuple(const Shape& shape);
[[nodiscard]] Shape shape_from(nb::handle sizes);

// These two are called without the GIL.

// That of the checkpoint which `arguments` name.
[[nodiscard]] std::shared_ptr<cli::Tokenizer> tokenizer_for(const cli::Arguments& arguments);

// `arguments` were parsed from `words`, which each worker parses again.
[[nodiscard]] std::shared_ptr<Cluster> cluster_for(const cli::Arguments& arguments,
                                                   const std::vector<std::string>& words);

void bind_cluster(nb::module_& module);
void bind_trees(nb::module_& module);
void bind_checkpoints(nb::module_& module);
void bind_runs(nb::module_& module);

}  // namespace tensorferry::python
