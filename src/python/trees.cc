// Bindings for the trees that Python holds.
#include <nanobind/ndarray.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "maxtext/paths.h"
#include "maxtext/patterns.h"
#include "maxtext/wrapping.h"
#include "python/bindings.h"
#include "train/restack.h"
#include "train/sharded_array.h"
#include "view/views.h"

namespace tensorferry::python {
namespace {

using Buffer = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// An integer key is a position in a list.
Path path_from(nb::handle keys) {
  Path path;
  for (const nb::handle key : keys)
    path.push_back({nb::cast<std::string>(nb::str(key)), nb::isinstance<nb::int_>(key)});
  return path;
}

Leaf::Kind kind_from(const std::string& name) {
  auto kind = Leaf::Kind::kArray;
  while (name != kind_name(kind)) kind = static_cast<Leaf::Kind>(static_cast<int>(kind) + 1);
  return kind;
}

DType dtype_from(const std::string& name, const Path& path) {
  const std::optional<DType> dtype = find_dtype(name);
  if (!dtype) throw invalid("{} has the dtype {}, which cannot be stored", printable(path), printable(name));
  return *dtype;
}

const std::byte* bytes_in(nb::handle buffer, std::int64_t expected) {
  const auto bytes = nb::cast<Buffer>(buffer, false);
  if (std::cmp_not_equal(bytes.size(), expected))
    throw invalid("a shard has {} bytes, and {} are due", bytes.size(), expected);
  return reinterpret_cast<const std::byte*>(bytes.data());
}

HostBox host_box(nb::handle buffer, const Shape& shape, DType dtype) {
  return {bytes_in(buffer, volume(shape) * size_of(dtype)), keep(nb::borrow(buffer))};
}

// `data` is the shard's bytes, or a function that begins to copy a box of the shard. That returns a function
// which waits for the bytes.
Shard shard_from(nb::handle data, const Shape& shape, DType dtype) {
  if (!nb::isinstance<nb::callable>(data)) return {.in_memory = host_box(data, shape, dtype)};
  return {.start_copy = [start = keep(nb::borrow(data)), dtype](const Box& box) -> std::function<HostBox()> {
    const nb::gil_scoped_acquire gil;
    return
        [wait = keep((*start)(shape_tuple(box.origin), shape_tuple(box.shape))), shape = box.shape, dtype] {
          const nb::gil_scoped_acquire gil_again;
          return host_box((*wait)(), shape, dtype);
        };
  }};
}

void add_leaf(TreeBuilder& self, nb::handle keys, const std::string& kind, const std::string& text,
              const std::string& dtype, nb::handle shape) {
  Leaf leaf{path_from(keys), {}, kind_from(kind), text};
  if (!dtype.empty()) leaf.tensor = zeros(dtype_from(dtype, leaf.path), shape_from(shape));
  self.tree.push_back(std::move(leaf));
}

// Each of `shards` is an origin, the data, and the fields of Replicas.
void set_shards(TreeBuilder& self, nb::handle shard_shape, nb::handle shards, const std::string& scope,
                bool needs_copy, bool can_be_cut) {
  static constexpr std::array<std::string_view, 3> kScopes{"global", "device", "host"};
  Leaf& leaf = self.tree.at(self.tree.size() - 1);
  if (leaf.tensor.bytes() == 0) return;
  const Grid grid{leaf.tensor.shape(), shape_from(shard_shape)};
  auto array = std::make_shared<ShardedArraySource>(
      join(leaf.path), leaf.tensor.dtype(), grid, needs_copy,
      static_cast<ShardedArraySource::Scope>(std::ranges::find(kScopes, scope) - kScopes.begin()));
  for (const nb::handle each : shards) {
    Shard shard = shard_from(each[1], grid.cell, array->dtype());
    shard.can_be_cut = can_be_cut;
    shard.replicas = {nb::cast<int>(each[2]), nb::cast<int>(each[3]), nb::cast<int>(each[4])};
    array->add_shard(shape_from(each[0]), std::move(shard));
  }
  leaf.tensor = stored(std::move(array));
}

// Adds a leaf of the same type as an earlier one. They share their tensor, which is most of a leaf's memory.
void add_leaf_like(TreeBuilder& self, nb::handle keys, std::size_t earlier) {
  const Leaf& like = self.tree.at(earlier);
  self.tree.push_back(Leaf{path_from(keys), like.tensor, like.kind, like.text});
}

nb::list restack_tree(const TreeBuilder& builder, bool scanned, bool is_cache, std::int64_t dense_layers,
                      const ModelOptions& model) {
  nb::list leaves;
  for (const Restacked& leaf : restack(
           builder.tree, {scanned ? Layout::kScanned : Layout::kUnscanned, is_cache, dense_layers, model})) {
    leaves.append(nb::make_tuple(
        path_tuple(leaf.path), shape_tuple(leaf.shape), shape_tuple({leaf.inputs.begin(), leaf.inputs.end()}),
        shape_tuple(leaf.box.origin), shape_tuple(leaf.box.shape), shape_tuple(leaf.axes)));
  }
  return leaves;
}

// Returns each key under which MaxText keeps layers, with `#` for a number.
std::set<std::string> layer_keys() {
  std::set<std::string> keys;
  for (const SharedPattern& pattern : layer_catalog().patterns) {
    for (const auto* sites : {&pattern->scanned, &pattern->unscanned}) {
      for (const Site& site : *sites)
        std::ranges::copy(split(site.keys, '/'), std::inserter(keys, keys.end()));
    }
  }
  return keys;
}

}  // namespace

nb::list use_names(const Tree& tree) {
  static constexpr std::array kNames{"weight", "factor", "variable", "random", "optimizer", "other"};
  nb::list names;
  for (const Use use : classify(tree)) names.append(kNames.at(static_cast<std::size_t>(use)));
  return names;
}

nb::tuple path_tuple(const Path& path) {
  nb::list keys;
  for (const Key& key : path) {
    const std::optional<std::int64_t> index = key.is_index ? parse_index(key.text) : std::nullopt;
    keys.append(index ? nb::cast(*index) : nb::cast(key.text));
  }
  return nb::tuple(keys);
}

nb::tuple shape_tuple(const Shape& shape) {
  nb::list sizes;
  for (const std::int64_t size : shape) sizes.append(size);
  return nb::tuple(sizes);
}

Shape shape_from(nb::handle sizes) {
  Shape shape;
  for (const nb::handle size : sizes) shape.push_back(nb::cast<std::int64_t>(size));
  return shape;
}

void bind_trees(nb::module_& module) {
  module.def("unboxed", [](nb::handle path) { return path_tuple(unboxed(path_from(path))); });
  module.def("weight_kind", [](nb::handle path) { return weight_kind(path_from(path)); });
  module.def("is_optimizer_state", [](nb::handle path) { return is_optimizer_state(path_from(path)); });
  module.def("layer_keys", layer_keys);
  nb::class_<TreeBuilder>(module, "Tree")
      .def(nb::init<>())
      .def("add_leaf", add_leaf)
      .def("set_shards", set_shards)
      .def("uses", [](const TreeBuilder& self) { return use_names(self.tree); })
      .def("holds_maxtext_model", [](const TreeBuilder& self) { return holds_maxtext_model(self.tree); })
      .def("add_leaf_like", add_leaf_like)
      .def("restack", restack_tree);
}

}  // namespace tensorferry::python
