// Bindings that open, match and read checkpoints.
#include <malloc.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/error.h"
#include "engine/run.h"
#include "format/any/open.h"
#include "python/bindings.h"
#include "python/interruptible.h"
#include "python/reading.h"
#include "train/adapt.h"
#include "train/restore.h"

namespace tensorferry::python {
namespace {

// Leaves share their equal keys, names and shapes, which would otherwise be most of the list's memory.
nb::list leaves_of(const Checkpoint& self) {
  const nb::object known = nb::dict().attr("setdefault");
  const auto shared = [&](const nb::object& value) { return known(value, value); };
  nb::list leaves;
  for (const Leaf& leaf : self.tree) {
    nb::list keys;
    for (const nb::handle key : path_tuple(leaf.path)) keys.append(shared(nb::borrow(key)));
    const std::string dtype(leaf.tensor ? name_of(leaf.tensor.dtype()) : "");
    leaves.append(nb::make_tuple(nb::tuple(keys), shared(nb::str(kind_name(leaf.kind))), leaf.text,
                                 shared(nb::cast(dtype)),
                                 shared(shape_tuple(leaf.tensor ? leaf.tensor.shape() : Shape()))));
  }
  return leaves;
}

// Returns the adapted checkpoint, whose notes are routine, and the warnings. It leaves `target` empty.
nb::tuple adapted(const Checkpoint& self, TreeBuilder& target, bool partial, bool weights_only,
                  const std::string& how_to_ask, const ModelOptions& model, Resources resources) {
  Adapted result;
  interruptibly(resources, [&] {
    result =
        adapt(self, std::exchange(target.tree, {}), {{partial, weights_only, how_to_ask}, model, resources});
    // glibc would keep the memory of the trees that were just freed, where Python cannot use it.
    if (constexpr std::size_t kManyLeaves = 10'000; self.tree.size() >= kManyLeaves) ::malloc_trim(0);
  });
  return nb::make_tuple(Checkpoint{.location = self.location,
                                   .tree = std::move(result.leaves),
                                   .is_local = self.is_local,
                                   .notes = std::move(result.notes)},
                        result.warnings);
}

std::string iterator_state(const Checkpoint& self, std::size_t process) {
  const std::optional<std::string> state =
      interruptibly([&] { return self.step_content.iterators.read(process); });
  if (state) return *state;
  throw invalid("{} is one process's part of the step, and lacks the data iterator of process {}",
                self.step_folder.shown(), process);
}

// Each box is a leaf's index, an origin and a shape.
void require_boxes_held(const Checkpoint& self, const nb::object& boxes) {
  if (!self.is_local) return;
  std::vector<Request> requests;
  for (const nb::handle box : boxes)
    requests.push_back(
        {&self.tree.at(nb::cast<std::size_t>(box[0])), {shape_from(box[1]), shape_from(box[2])}, {}});
  interruptibly([&] { require_held(requests); });
}

std::optional<Checkpoint> open_if_checkpoint(const std::string& path) {
  return interruptibly([&] { return unless_damaged([&] { return std::optional(open_checkpoint(path)); }); });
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
      .def_prop_ro("pinned_path", [](const Checkpoint& self) { return pinned_url(self.location); })
      .def_ro("step", &Checkpoint::step)
      .def_prop_ro("is_safetensors",
                   [](const Checkpoint& self) { return self.format != Checkpoint::Format::kOrbax; })
      .def_ro("notes", &Checkpoint::notes)
      .def_ro("provenance", &Checkpoint::provenance)
      .def_prop_ro("metadata", [](const Checkpoint& self) { return self.step_content.metadata; })
      .def_prop_ro("iterator_count", [](const Checkpoint& self) { return self.step_content.iterators.count; })
      .def("iterator_state", iterator_state)
      .def("restore_notes", restore_notes)
      .def("leaves", leaves_of)
      .def("uses", [](const Checkpoint& self) { return use_names(self.tree); })
      .def(
          "survey",
          [](const Checkpoint& self) { return interruptibly([&] { return survey(tensors_of(self.tree)); }); })
      .def("with_maxtext_factors",
           [](const Checkpoint& self, const std::string& base, bool scanned, const ModelOptions& model) {
             const Layout layout = scanned ? Layout::kScanned : Layout::kUnscanned;
             return interruptibly([&] { return with_factors_for(self, {}, base, layout, model); });
           })
      .def("with_factors_for",
           [](const Checkpoint& self, const TreeBuilder& target, const std::string& base, bool scanned,
              const ModelOptions& model) {
             const Layout layout = scanned ? Layout::kScanned : Layout::kUnscanned;
             return interruptibly([&] { return with_factors_for(self, target.tree, base, layout, model); });
           })
      .def("require_held", require_boxes_held)
      .def("adapted", adapted)
      .def("chunking", chunking_of)
      .def("read", read_boxes)
      .def("read_windows", read_windows);
}

}  // namespace tensorferry::python
