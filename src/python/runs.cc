// Saving, and the manager of a run.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "core/error.h"
#include "core/names.h"
#include "core/text.h"
#include "engine/fill.h"
#include "format/orbax/optimizer_item.h"
#include "python/bindings.h"
#include "run/load.h"

namespace tensorferry::python {
namespace {

using Notes = std::vector<std::string>;

class PythonPeers final : public Peers {
 public:
  explicit PythonPeers(nb::handle exchange)
      : exchange_(keep(nb::borrow(exchange))),
        rank_(nb::cast<int>(exchange.attr("rank"))),
        size_(nb::cast<int>(exchange.attr("size"))) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

 private:
  std::vector<std::string> exchange(const std::string& message) override {
    const nb::gil_scoped_acquire gil;
    std::vector<std::string> messages;
    for (const nb::handle each : (*exchange_)(nb::bytes(message.data(), message.size()))) {
      const auto bytes = nb::cast<nb::bytes>(each);
      messages.emplace_back(bytes.c_str(), bytes.size());
    }
    return messages;
  }

  std::shared_ptr<nb::object> exchange_;
  int rank_;
  int size_;
};

// Its threads may need the GIL to finish, so it is not held while they are waited for.
struct Run {
  std::unique_ptr<Manager> manager;
  std::recursive_mutex mutex;

  // Python's threads take turns. Called without the GIL, which the one that has the turn may need.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> turn() { return std::unique_lock(mutex); }

  ~Run() {
    const nb::gil_scoped_release released;
    manager.reset();
  }
};

OrbaxOptions orbax_options(const std::string& compress, int zarr = 3, bool ocdbt = true) {
  if (zarr != 2 && zarr != 3) throw invalid("zarr is 2 or 3, not {}", zarr);
  const auto* name = std::ranges::find(kCompressionNames, compress);
  if (name == kCompressionNames.end())
    throw invalid("compress is 'none', 'zstd' or 'planes', not '{}'", printable(compress));
  return {static_cast<Compression>(name - kCompressionNames.begin()), zarr, ocdbt};
}

void save_one(const std::string& path, TreeBuilder& builder, bool overwrite, const std::string& metadata,
              const std::string& compress, Resources resources, nb::handle exchange) {
  const std::shared_ptr<Peers> peers = peers_from(exchange);
  interruptibly(resources, [&] {
    save_tree(locate(path), std::move(builder.tree), metadata, overwrite, orbax_options(compress), resources,
              *peers);
  });
}

void make_run(Run* self, const std::string& folder, const std::string& local_folder, nb::handle numbers,
              const std::string& item, const std::string& compress, int zarr, bool ocdbt,
              const Resources& resources, nb::handle exchange, nb::handle copy_exchange) {
  const Shape n = shape_from(numbers);
  ManagerOptions options{.interval = n.at(0),
                         .retention = {n.at(1), n.at(2)},
                         .local_interval = n.at(3),
                         .local_retention = {n.at(4)},
                         .item = item,
                         .orbax = orbax_options(compress, zarr, ocdbt),
                         .resources = resources};
  if (!local_folder.empty()) options.local_folder = locate(local_folder);
  const std::shared_ptr<Peers> peers = peers_from(exchange);
  const std::shared_ptr<Peers> copy_peers = peers_from(copy_exchange);
  const nb::gil_scoped_release released;
  new (self) Run{std::make_unique<Manager>(locate(folder), std::move(options), peers, copy_peers)};
}

// The notes go into a list of the caller's, who wants them also when the restore fails.
template <class Work>
auto with_notes(nb::list& list, Work work) {
  Notes notes;
  const auto hand_over = [&] {
    for (const std::string& note : notes) list.append(note);
  };
  try {
    auto result = [&] {
      const nb::gil_scoped_release released;
      return work(notes);
    }();
    hand_over();
    return result;
  } catch (...) {
    hand_over();
    throw;
  }
}

std::optional<std::int64_t> restore(Run& self, std::optional<std::int64_t> step, const nb::callable& attempt,
                                    nb::list list) {
  const auto call = [&](const Checkpoint& checkpoint) {
    Checkpoint whole = orbax::with_optimizer_item(checkpoint);
    call_python([&] { attempt(nb::cast(std::move(whole))); });
  };
  return with_notes(list, [&](Notes& notes) {
    const auto turn = self.turn();
    return self.manager->restore(step, call, notes);
  });
}

// Finds out which steps are damaged, from the newest down to the first that is whole.
void examine(Run& self, const Resources& resources) {
  const auto turn = self.turn();
  const auto read = [&](const Checkpoint& step) {
    read_through(orbax::with_optimizer_item(step).tree, resources);
  };
  Notes repeated_by_the_restore;
  self.manager->restore(std::nullopt, read, repeated_by_the_restore);
}

// Python's exit handlers cannot set the exit status. This one runs after all of them.
void fail_at_exit() {
  std::ignore = std::atexit([] {
    std::ignore = std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  });
}

int load(Run* run, const std::string& hugging_face, const std::string& weights, const std::string& state,
         bool has_conversion, nb::handle exchange, const nb::callable& attempt, nb::list list) {
  const std::shared_ptr<Peers> peers = peers_from(exchange);
  const Origins origins{run != nullptr ? run->manager.get() : nullptr, hugging_face, weights, state,
                        has_conversion};
  const auto call = [&](const Checkpoint& checkpoint, Origin origin) {
    const bool continues = origin == Origin::kRun || origin == Origin::kState;
    Checkpoint whole = continues ? orbax::with_optimizer_item(checkpoint) : checkpoint;
    call_python([&] { attempt(nb::cast(std::move(whole)), static_cast<int>(origin)); });
  };
  return with_notes(list, [&](Notes& notes) {
    const auto turn = run != nullptr ? run->turn() : std::unique_lock<std::recursive_mutex>();
    return static_cast<int>(load_first(origins, *peers, call, notes));
  });
}

}  // namespace

std::shared_ptr<Peers> peers_from(nb::handle exchange) {
  return exchange.is_none() ? std::make_shared<Peers>() : std::make_shared<PythonPeers>(exchange);
}

void bind_runs(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> released;
  const auto any = nb::arg();
  const auto optional = nb::arg().none();
  module.def("save", save_one, any, any, any, any, any, any, optional);
  nb::class_<Run>(module, "Run")
      .def("__init__", make_run, any, any, any, any, any, any, any, any, optional, optional)
      .def(
          "should_save",
          [](Run& self, std::int64_t step) {
            const auto turn = self.turn();
            return self.manager->should_save(step);
          },
          released)
      .def(
          "save",
          [](Run& self, std::int64_t step, TreeBuilder& builder, const std::string& metadata,
             const std::string& iterator, bool force) {
            const auto turn = self.turn();
            return self.manager->save(step, std::move(builder.tree), metadata, iterator, force);
          },
          released)
      .def(
          "wait",
          [](Run& self) {
            const auto turn = self.turn();
            self.manager->wait();
          },
          released)
      .def(
          "raise_failure",
          [](Run& self) {
            const auto turn = self.turn();
            self.manager->raise_failure();
          },
          released)
      .def(
          "steps",
          [](Run& self) {
            const auto turn = self.turn();
            return self.manager->steps();
          },
          released)
      .def(
          "peek",
          [](Run& self, std::int64_t step) {
            const auto turn = self.turn();
            return self.manager->peek(step);
          },
          released)
      .def("examine", examine, released)
      .def("restore", restore, optional, any, any);
  module.def("fail_at_exit", fail_at_exit);
  module.def("load", load, optional, any, any, any, any, optional, any, any);
}

}  // namespace tensorferry::python
