// Bindings that open, match and read checkpoints.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/error.h"
#include "core/text.h"
#include "engine/fill.h"
#include "engine/run.h"
#include "format/any/open.h"
#include "python/bindings.h"
#include "python/buffers.h"
#include "python/interruptible.h"
#include "train/adapt.h"
#include "train/restore.h"

namespace tensorferry::python {
namespace {

nb::list leaves_of(const Checkpoint& self) {
  nb::list leaves;
  for (const Leaf& leaf : self.tree) {
    const std::string dtype(leaf.tensor ? name_of(leaf.tensor.dtype()) : "");
    leaves.append(nb::make_tuple(path_tuple(leaf.path), kind_name(leaf.kind), leaf.text, dtype,
                                 shape_tuple(leaf.tensor ? leaf.tensor.shape() : Shape())));
  }
  return leaves;
}

// Returns the adapted checkpoint, whose notes are routine, and the warnings.
nb::tuple adapted(const Checkpoint& self, const TreeBuilder& target, bool partial, bool weights_only,
                  const std::string& how_to_ask, const ModelOptions& model, Resources resources) {
  Adapted result;
  interruptibly(resources, [&] {
    result = adapt(self, target.tree, {{partial, weights_only, how_to_ask}, model, resources});
  });
  return nb::make_tuple(
      Checkpoint{
          .location = self.location, .tree = std::move(result.leaves), .notes = std::move(result.notes)},
      result.warnings);
}

std::optional<Checkpoint> open_if_checkpoint(const std::string& path) {
  return interruptibly([&] { return unless_damaged([&] { return std::optional(open_checkpoint(path)); }); });
}

std::vector<std::string> notes_on(const std::vector<Rounded>& rounded) {
  if (rounded.empty()) return {};
  std::int64_t values = 0;
  for (const Rounded& tensor : rounded) {
    values += tensor.values;
    if (tensor.overflowed == 0) continue;
    throw advise(mismatch("{} has {} that the target's dtype cannot hold, and that would become Inf",
                          printable(tensor.name), counted(tensor.overflowed, "value")),
                 {}, "give the target a wider dtype");
  }
  return {
      fmt::format("{} rounded, beginning in {}", counted(values, "value"), printable(rounded.front().name))};
}

// Each box is a leaf's index, an origin and a shape. Returns the bytes of each, and notes on rounding.
nb::tuple read_boxes(const Checkpoint& self, const nb::list& boxes, Resources resources) {
  std::vector<Request> requests;
  std::vector<std::int64_t> sizes;
  for (const nb::handle box : boxes) {
    const Leaf& leaf = self.tree.at(nb::cast<std::size_t>(box[0]));
    requests.push_back({&leaf, {shape_from(box[1]), shape_from(box[2])}, {}});
    sizes.push_back(volume(requests.back().box.shape) * size_of(leaf.tensor.dtype()));
  }
  const Buffers buffers = allocate_buffers(sizes);
  for (std::size_t i = 0; i < requests.size(); ++i) requests[i].buffer = buffers.bytes[i];
  std::vector<Rounded> rounded;
  interruptibly(resources, [&] { rounded = fill(requests, resources); });
  return nb::make_tuple(buffers.views, notes_on(rounded));
}

}  // namespace

void bind_checkpoints(nb::module_& module) {
  module.def("open_if_checkpoint", open_if_checkpoint);
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(
          "__init__",
          [](Checkpoint* self, const std::string& path, std::optional<std::int64_t> step,
             const std::string& item) {
            new (self) Checkpoint(interruptibly([&] { return open_checkpoint(path, {step, item}); }));
          },
          nb::arg(), nb::arg().none(), nb::arg())
      .def("with_tree",
           [](const Checkpoint& self, const TreeBuilder& builder) {
             return Checkpoint{.format = Checkpoint::Format::kOrbax,
                               .location = self.location,
                               .tree = builder.tree,
                               .notes = self.notes};
           })
      .def_prop_ro("path", [](const Checkpoint& self) { return self.location.path; })
      .def_ro("step", &Checkpoint::step)
      .def_prop_ro("is_safetensors",
                   [](const Checkpoint& self) { return self.format != Checkpoint::Format::kOrbax; })
      .def_ro("notes", &Checkpoint::notes)
      .def_ro("provenance", &Checkpoint::provenance)
      .def_prop_ro("metadata", [](const Checkpoint& self) { return self.step_content.metadata; })
      .def_prop_ro("iterator_states",
                   [](const Checkpoint& self) { return self.step_content.iterator_states; })
      .def("restore_notes", restore_notes)
      .def("leaves", leaves_of)
      .def("uses", [](const Checkpoint& self) { return use_names(self.tree); })
      .def(
          "survey",
          [](const Checkpoint& self) { return interruptibly([&] { return survey(tensors_of(self.tree)); }); })
      .def("with_maxtext_factors",
           [](const Checkpoint& self, const std::string& base, bool scanned, const ModelOptions& model) {
             const Layout layout = scanned ? Layout::kScanned : Layout::kUnscanned;
             return interruptibly([&] { return with_maxtext_factors(self, base, layout, model); });
           })
      .def("adapted", adapted)
      .def("read", read_boxes);
}

}  // namespace tensorferry::python
