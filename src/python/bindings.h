// Declarations that the parts of the extension module share. They only adapt: behaviour lives in the library.
//
// module.cc defines the module and calls the bind_*() functions below, each of which has a file of its own.
// Python describes its trees with a TreeBuilder, and gets restored data in Buffers (buffers.h). A long call
// runs as an Interruptible (interruptible.h), so that Ctrl-C stops it. A SharedManager (shared_manager.h)
// guards a Manager against threads and forks. tokenizer.cc and cluster.cc implement two C++ interfaces in
// Python.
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

// Converts a Python exception to an Error, or returns nullopt if it is not a tensorferry.Error.
[[nodiscard]] std::optional<Error> error_from(const nb::python_error& raised);

// Keeps a Python object alive. The result may be destroyed on any thread.
[[nodiscard]] std::shared_ptr<nb::object> keep(nb::object object);

// Returns what classify() says of each leaf, in the words of _core.pyi.
[[nodiscard]] nb::list use_names(const Tree& tree);

[[nodiscard]] nb::tuple path_tuple(const Path& path);
[[nodiscard]] nb::tuple shape_tuple(const Shape& shape);
[[nodiscard]] Shape shape_from(nb::handle sizes);

// Returns a tokenizer of the `tokenizers` package. With `chat`, it applies the model's chat template.
[[nodiscard]] std::shared_ptr<cli::Tokenizer> package_tokenizer(bool chat);

// This is called without the GIL. `arguments` were parsed from `words`, which each worker parses again.
[[nodiscard]] std::shared_ptr<Cluster> cluster_for(const cli::Arguments& arguments,
                                                   const std::vector<std::string>& words);

void bind_cluster(nb::module_& module);
void bind_trees(nb::module_& module);
void bind_checkpoints(nb::module_& module);
void bind_live(nb::module_& module);
void bind_models(nb::module_& module);
void bind_runs(nb::module_& module);
void bind_items(nb::module_& module);
void bind_rotary(nb::module_& module);

}  // namespace tensorferry::python
