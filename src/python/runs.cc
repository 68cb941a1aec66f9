// Saving, and the manager of a run.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "core/error.h"
#include "core/names.h"
#include "core/text.h"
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

// `exchange` is None for a process on its own.
std::shared_ptr<Peers> peers_from(nb::handle exchange) {
  return exchange.is_none() ? std::make_shared<Peers>() : std::make_shared<PythonPeers>(exchange);
}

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

// A method of the manager as one of Run, to be called without the GIL.
template <class Result, class... Args>
auto in_turn(Result (Manager::*method)(Args...)) {
  return [method](Run& self, Args... args) {
    const auto turn = self.turn();
    return (*self.manager.*method)(args...);
  };
}

OrbaxOptions orbax_options(const std::string& compress, int zarr, bool ocdbt) {
  if (zarr != 2 && zarr != 3) throw invalid("zarr is 2 or 3, not {}", zarr);
  const auto* name = std::ranges::find(kCompressionNames, compress);
  if (name == kCompressionNames.end())
    throw invalid("compress is 'none', 'zstd' or 'planes', not '{}'", printable(compress));
  return {static_cast<Compression>(name - kCompressionNames.begin()), zarr, ocdbt};
}

void save_one(const std::string& path, TreeBuilder& builder, bool overwrite, const std::string& metadata,
              const std::string& compress, int zarr, bool ocdbt, Resources resources, nb::handle exchange) {
  const std::shared_ptr<Peers> peers = peers_from(exchange);
  interruptibly(resources, [&] {
    save_tree(locate(path), std::move(builder.tree), metadata, overwrite,
              orbax_options(compress, zarr, ocdbt), resources, *peers);
  });
}

void make_options(ManagerOptions* self, std::int64_t interval, std::int64_t keep, std::int64_t period,
                  const std::string& local_folder, std::int64_t local_interval, std::int64_t local_keep,
                  const std::string& item, const std::string& compress, int zarr, bool ocdbt,
                  const Resources& resources) {
  new (self) ManagerOptions{
      .interval = interval,
      .retention = {keep, period},
      .local_folder = local_folder.empty() ? std::nullopt : std::optional(locate(local_folder)),
      .local_interval = local_interval,
      .local_retention = {local_keep},
      .item = item,
      .orbax = orbax_options(compress, zarr, ocdbt),
      .resources = resources};
}

void make_run(Run* self, const std::string& folder, const ManagerOptions& options, nb::handle exchange,
              nb::handle copy_exchange) {
  const std::shared_ptr<Peers> peers = peers_from(exchange);
  const std::shared_ptr<Peers> copy_peers = peers_from(copy_exchange);
  const nb::gil_scoped_release released;
  new (self) Run{std::make_unique<Manager>(locate(folder), options, peers, copy_peers)};
}

bool should_save(Run& self, std::int64_t step) {
  const auto turn = self.turn();
  return self.manager->should_save(step);
}

bool save_step(Run& self, std::int64_t step, TreeBuilder& builder, const std::string& metadata,
               const std::string& iterator, bool force, bool waits) {
  const auto turn = self.turn();
  return self.manager->save(step, std::move(builder.tree), metadata, iterator, {force, waits});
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
    call_python([&] { attempt(nb::cast(checkpoint, nb::rv_policy::copy)); });
  };
  return with_notes(list, [&](Notes& notes) {
    const auto turn = self.turn();
    return self.manager->restore(step, call, notes);
  });
}

// Python's exit handlers cannot set the exit status. This one runs after all of them.
void fail_at_exit() {
  std::ignore = std::atexit([] {
    std::ignore = std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  });
}

const char* source_name(Origin origin) {
  static constexpr std::array kNames{"run", "huggingface", "weights", "state", "nothing"};
  return kNames.at(static_cast<std::size_t>(origin));
}

const char* load(Run* run, const std::string& hugging_face, const std::string& weights,
                 const std::string& state, bool has_conversion, nb::handle exchange,
                 const nb::callable& attempt, nb::list list) {
  const std::shared_ptr<Peers> peers = peers_from(exchange);
  const Origins origins{run != nullptr ? run->manager.get() : nullptr, hugging_face, weights, state,
                        has_conversion};
  const auto call = [&](const Checkpoint& checkpoint, Origin origin) {
    call_python([&] { attempt(nb::cast(checkpoint, nb::rv_policy::copy), source_name(origin)); });
  };
  return with_notes(list, [&](Notes& notes) {
    const auto turn = run != nullptr ? run->turn() : std::unique_lock<std::recursive_mutex>();
    return source_name(load_first(origins, *peers, call, notes));
  });
}

}  // namespace

void bind_runs(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> released;
  const auto any = nb::arg();
  const auto optional = nb::arg().none();
  module.def("save", save_one, any, any, any, any, any, any, any, any, optional);
  nb::class_<ManagerOptions>(module, "RunOptions").def("__init__", make_options);
  nb::class_<Run>(module, "Run")
      .def("__init__", make_run, any, any, optional, optional)
      .def("should_save", should_save, released)
      .def("save", save_step, released)
      .def("wait", in_turn(&Manager::wait), released)
      .def("raise_failure", in_turn(&Manager::raise_failure), released)
      .def("steps", in_turn(&Manager::steps), released)
      .def("peek", in_turn(&Manager::peek), released)
      .def("pass_over_damage", in_turn(&Manager::pass_over_damage), released)
      .def("restore", restore, optional, any, any);
  module.def("fail_at_exit", fail_at_exit);
  module.def("load", load, optional, any, any, any, any, optional, any, any);
}

}  // namespace tensorferry::python
