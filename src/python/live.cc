// Bindings that convert a tree in memory.
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cli/perform.h"
#include "ops/convert/convert.h"
#include "ops/convert/hf_weights.h"
#include "python/buffers.h"
#include "python/interruptible.h"
#include "python/saving.h"

namespace tensorferry::python {
namespace {

// `prepare` is given a buffer as a NumPy array of bytes, and JAX may keep that after the call.
void make_holders(TreeHolders* self, nb::handle channel, int process_index, nb::callable prepare) {
  using Buffer = std::shared_ptr<Arena>;
  const auto in_python = [prepare = keep(std::move(prepare))](const Buffer& buffer) -> std::function<void()> {
    const nb::gil_scoped_acquire gil;
    const nb::capsule owner(new Buffer(buffer),
                            [](void* kept) noexcept { delete static_cast<Buffer*>(kept); });
    const nb::ndarray<nb::numpy, std::uint8_t, nb::ndim<1>> bytes(buffer->all().data(),
                                                                  {buffer->all().size()}, owner);
    return [combine = keep((*prepare)(bytes))] {
      const nb::gil_scoped_acquire gil_again;
      (*combine)();
    };
  };
  new (self) TreeHolders{group_from(channel), process_index, in_python};
}

// `words` are the command line of `convert`, whose source is not used.
std::string convert_tree(TreeBuilder& builder, const std::string& metadata, const TreeHolders& holders,
                         const std::vector<std::string>& words) {
  cli::Arguments arguments = cli::parse_arguments(words).value();
  std::string report;
  interruptibly(arguments.resources, [&] {
    LiveTree source(std::move(builder.tree), metadata, holders, arguments.resources);
    report = convert(source, arguments.second, cli::completed(arguments.convert, arguments));
  });
  return report;
}

void make_hf_weights(HfWeights* self, TreeBuilder& builder, const std::string& metadata,
                     const TreeHolders& holders, const std::vector<std::string>& words) {
  cli::Arguments arguments = cli::parse_arguments(words).value();
  std::optional<HfWeights> weights;
  interruptibly(arguments.resources, [&] {
    weights.emplace(
        std::make_unique<LiveTree>(std::move(builder.tree), metadata, holders, arguments.resources),
        cli::completed(arguments.convert, arguments));
  });
  new (self) HfWeights(std::move(weights).value());
}

// Returns the name, the dtype, the shape and the bytes of one tensor.
nb::tuple read_hf_weight(HfWeights& self, std::size_t index) {
  const Leaf& leaf = self.converted().tree.at(index);
  const Buffers buffers = allocate_buffers({leaf.tensor.bytes()});
  Interruptible call;
  call.run([&] { self.read(index, buffers.bytes.front(), call.cancel()); });
  return nb::make_tuple(join(leaf.path), std::string(name_of(leaf.tensor.dtype())),
                        shape_tuple(leaf.tensor.shape()), buffers.views[0]);
}

}  // namespace

void bind_live(nb::module_& module) {
  nb::class_<TreeHolders>(module, "TreeHolders")
      .def("__init__", make_holders, nb::arg().none(), nb::arg(), nb::arg());
  module.def("convert_tree", convert_tree);
  nb::class_<HfWeights>(module, "HfWeights")
      .def("__init__", make_hf_weights)
      .def("__len__", [](const HfWeights& self) { return self.converted().tree.size(); })
      .def_prop_ro("notes", [](const HfWeights& self) { return self.converted().notes; })
      .def_prop_ro("warnings", [](const HfWeights& self) { return self.converted().warnings; })
      .def("left_out",
           [](const HfWeights& self) {
             nb::list leaves;
             for (const LeftOut& leaf : self.converted().left_out)
               leaves.append(nb::make_tuple(leaf.name, leaf.reason));
             return leaves;
           })
      .def("read", read_hf_weight);
}

}  // namespace tensorferry::python
