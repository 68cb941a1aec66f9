// Bindings that write and read one item of a step that Orbax manages.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>

#include "core/error.h"
#include "format/orbax/reader.h"
#include "python/interruptible.h"
#include "python/saving.h"
#include "store/any/locate.h"
#include "train/item_save.h"
#include "view/views.h"

namespace tensorferry::python {
namespace {

std::unique_ptr<ItemSave> start_item_save(TreeBuilder& builder, const nb::callable& folder,
                                          const nb::callable& tree_files, const nb::dict& model_files,
                                          const Provenance& model_record,
                                          const std::optional<std::string>& compress, int zarr, bool ocdbt,
                                          const Resources& resources, std::int64_t staging_bytes,
                                          std::int64_t most_staging_bytes, nb::handle channel,
                                          int process_index) {
  const auto locate_folder = [call = keep(folder)] {
    std::string path;
    {
      const nb::gil_scoped_acquire gil;
      path = nb::cast<std::string>((*call)());
    }
    return locate(path);
  };
  const auto describe_tree = [call = keep(tree_files)] {
    const nb::gil_scoped_acquire gil;
    return file_contents(nb::cast<nb::dict>((*call)()));
  };
  const ItemOptions options{.orbax = orbax_options(compress, zarr, ocdbt),
                            .resources = resources,
                            .staging = {.bytes = staging_bytes, .most_bytes = most_staging_bytes},
                            .process_index = process_index,
                            .folder = locate_folder,
                            .tree_files = describe_tree,
                            .model_files = file_contents(model_files),
                            .model_record = model_record};
  const std::shared_ptr<ProcessGroup> group = group_from(channel);
  return interruptibly([&] { return std::make_unique<ItemSave>(std::move(builder.tree), options, group); });
}

// Returns the leading part of `tensor` that fits `shape`, with zeros after it.
Tensor padded_or_truncated(Tensor tensor, const Shape& shape) {
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    Shape padding = tensor.shape();
    padding[axis] = shape[axis] - padding[axis];
    if (padding[axis] < 0) tensor = slice(tensor, axis, 0, shape[axis]);
    if (padding[axis] > 0) tensor = concat(std::array{tensor, zeros(tensor.dtype(), padding)}, axis);
  }
  return tensor;
}

// Returns a leaf for each of `requests`: an index in `self`, a dtype, and a shape of the same rank. The dtype
// is met only where the engine has the cast.
Checkpoint requested_leaves(const Checkpoint& self, const nb::list& requests) {
  Checkpoint result{.location = self.location};
  for (const nb::handle request : requests) {
    Tensor& tensor = result.tree.emplace_back(self.tree.at(nb::cast<std::size_t>(request[0]))).tensor;
    const std::optional<DType> dtype = find_dtype(nb::cast<std::string>(request[1]));
    if (dtype && is_wide_float(tensor.dtype()) && is_wide_float(*dtype) && dtype != DType::kFloat64)
      tensor = cast(tensor, *dtype);
    tensor = padded_or_truncated(tensor, shape_from(request[2]));
  }
  return result;
}

}  // namespace

void bind_items(nb::module_& module) {
  const auto any = nb::arg();
  const auto optional = nb::arg().none();
  nb::class_<ItemSave>(module, "ItemSave")
      .def("stage", [](ItemSave& self) { return interruptibly([&] { return self.stage(); }); })
      .def("release", [](ItemSave& self) { interruptibly([&] { self.release(); }); })
      .def("finish", &ItemSave::finish, nb::call_guard<nb::gil_scoped_release>())
      .def("cancel", &ItemSave::cancel);
  module.def("start_item_save", start_item_save, any, any, any, any, any, optional, any, any, any, any, any,
             optional, any);
  module.def("require_storable", [](const TreeBuilder& builder, bool ocdbt) {
    require_storable(builder.tree, "", {.ocdbt = ocdbt});
  });
  module.def("require_writable",
             [](const std::string& folder) { interruptibly([&] { require_writable(locate(folder)); }); });
  module.def("open_tree", [](const std::string& item) {
    return interruptibly([&] { return orbax::open_tree(locate(item)); });
  });
  module.def("requested_leaves", requested_leaves);
}

}  // namespace tensorferry::python
