// Bindings for saving and for a run's Manager.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "core/error.h"
#include "core/stop.h"
#include "core/text.h"
#include "python/bindings.h"
#include "python/saving.h"
#include "python/shared_manager.h"
#include "store/any/locate.h"
#include "train/restore.h"

namespace tensorferry::python {
namespace {

// Wraps a blocking method of Manager as an interruptible method of SharedManager.
template <class Result, class... Args>
auto waiting(Result (Manager::*method)(Args...)) {
  return [method](SharedManager& self, Args... args) {
    Interruptible call;
    return self.run(call, [&](Manager& manager) { return (manager.*method)(args...); });
  };
}

void save_one(const std::string& path, TreeBuilder& builder, bool overwrite, const std::string& metadata,
              const std::optional<std::string>& compress, int zarr, bool ocdbt, Resources resources,
              nb::handle channel, int process_index) {
  const std::shared_ptr<ProcessGroup> group = group_from(channel);
  interruptibly(resources, [&] {
    save_tree(locate(path), std::move(builder.tree), metadata, overwrite,
              orbax_options(compress, zarr, ocdbt), resources, *group, process_index);
  });
}

void make_options(ManagerOptions* self, std::int64_t interval, std::int64_t keep, std::int64_t period,
                  const std::string& local_folder, std::int64_t local_interval, std::int64_t local_keep,
                  const std::string& item, const std::optional<std::string>& compress, int zarr, bool ocdbt,
                  const Resources& resources, std::int64_t staging_bytes) {
  if (!item.empty() && (!stays_inside(item) || item.find('/') != std::string::npos || item == "iter"))
    throw std::invalid_argument(fmt::format("'{}' cannot be the name of an item", printable(item)));
  new (self) ManagerOptions{
      .interval = interval,
      .retention = {keep, period},
      .local_folder = local_folder.empty() ? std::nullopt : std::optional(locate(local_folder)),
      .local_interval = local_interval,
      .local_retention = {local_keep},
      .item = item,
      .orbax = orbax_options(compress, zarr, ocdbt),
      .resources = resources,
      .staging_bytes = staging_bytes};
}

void make_run(SharedManager* self, const std::string& folder, const ManagerOptions& options,
              nb::handle channel, nb::handle copy_channel) {
  const std::shared_ptr<ProcessGroup> group = group_from(channel);
  const std::shared_ptr<ProcessGroup> copy_group = group_from(copy_channel);
  new (self) SharedManager(
      interruptibly([&] { return std::make_unique<Manager>(locate(folder), options, group, copy_group); }));
}

bool save_step(SharedManager& self, std::int64_t step, TreeBuilder& builder, const std::string& metadata,
               const std::string& iterator, int process_index, bool force, bool waits) {
  Interruptible call;
  return self.run(call, [&](Manager& manager) {
    return manager.save(step, std::move(builder.tree), metadata, iterator, {force, waits, process_index});
  });
}

void set_model(SharedManager& self, const nb::dict& files, const Provenance& record) {
  self.turn()->set_model(file_contents(files), record);
}

// Appends a restore's notes to the caller's list, even if the restore fails.
struct Notes {
  nb::list list;
  std::vector<std::string> texts;

  ~Notes() {
    for (const std::string& text : texts) list.append(text);
  }
};

RestoreFunction attempt_in_python(Interruptible& call, const nb::callable& attempt) {
  return [&](const Checkpoint& checkpoint) {
    call.call_back([&] { attempt(nb::cast(checkpoint, nb::rv_policy::copy)); });
  };
}

std::optional<std::int64_t> restore_step(SharedManager& self, std::optional<std::int64_t> step,
                                         const nb::callable& attempt, nb::list list) {
  Interruptible call;
  Notes notes{std::move(list)};
  return self.run(call, [&](Manager& manager) {
    return manager.restore(step, attempt_in_python(call, attempt), notes.texts);
  });
}

void restore_path(const std::string& path, std::optional<std::int64_t> step, const std::string& item,
                  bool wants_optimizer, bool may_choose, nb::handle channel, const nb::callable& attempt,
                  nb::list list) {
  const std::shared_ptr<ProcessGroup> group = group_from(channel);
  Interruptible call;
  Notes notes{std::move(list)};
  using Optimizer = RestoreSource::Optimizer;
  const RestoreSource source{
      path, {step, item}, wants_optimizer ? Optimizer::kAlways : Optimizer::kWithWholeStep, may_choose};
  call.run([&] { restore_checkpoint(source, group, attempt_in_python(call, attempt), notes.texts); });
}

Checkpoint open_weights_in_all(const std::string& path, nb::handle channel) {
  const std::shared_ptr<ProcessGroup> group = group_from(channel);
  return interruptibly([&] { return open_in_all(path, *group); });
}

// Returns `url` at the commit that the first process finds. If the lookup fails, it returns `url` at the
// commit `otherwise`, and the error's message.
std::pair<std::string, std::string> pin_in_all(const std::string& url, const std::string& otherwise,
                                               nb::handle channel) {
  const std::shared_ptr<ProcessGroup> group = group_from(channel);
  std::string failure;
  const auto pin = [&]() -> std::string {
    try {
      return pinned_url(locate(url));
    } catch (const Error& error) {
      if (error.kind() == Error::Kind::kCancelled) throw;
      failure = error.what();
      return url_at_commit(url, otherwise);
    }
  };
  return interruptibly([&] {
    std::string pinned = group->broadcast(pin);
    return std::pair(std::move(pinned), group->broadcast([&] { return failure; }));
  });
}

// Python's exit handlers cannot set the exit status. This one runs after all of them, in forked children too.
void fail_at_exit() {
  static pid_t failed = 0;
  failed = ::getpid();
  std::ignore = std::atexit([] {
    if (failed != ::getpid()) return;
    std::ignore = std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  });
}

}  // namespace

void bind_runs(nb::module_& module) {
  const auto any = nb::arg();
  const auto optional = nb::arg().none();
  module.def("save", save_one, any, any, any, any, optional, any, any, any, optional, any);
  nb::class_<ManagerOptions>(module, "RunOptions")
      .def("__init__", make_options, any, any, any, any, any, any, any, optional, any, any, any, any);
  nb::class_<SharedManager>(module, "Run")
      .def("__init__", make_run, any, any, optional, optional)
      .def_prop_ro("is_inherited", &SharedManager::is_inherited)
      .def("require_own_process", &SharedManager::require_own_process)
      .def("should_save",
           [](SharedManager& self, std::int64_t step) { return self.turn()->should_save(step); })
      .def("is_due", [](SharedManager& self, std::int64_t step) { return self.turn()->is_due(step); })
      .def("is_busy", [](SharedManager& self) { return self.turn()->is_busy(); })
      .def("take_notes", [](SharedManager& self) { return self.turn()->take_notes(); })
      .def("remember_steps",
           [](SharedManager& self, bool remembers) { self.turn()->remember_steps(remembers); })
      .def("raise_failure", &SharedManager::raise_failure)
      .def("set_model", set_model)
      .def("save", save_step)
      .def("wait_for_save", waiting(&Manager::wait_for_save))
      .def("drain", waiting(&Manager::drain))
      .def("wait", waiting(&Manager::wait))
      .def("steps", waiting(&Manager::steps))
      .def("peek", waiting(&Manager::peek))
      .def("skip_damaged_steps", waiting(&Manager::skip_damaged_steps))
      .def("restore", restore_step, optional, any, any);
  module.def("restore", restore_path, any, optional, any, any, any, optional, any, any);
  module.def("open_in_all", open_weights_in_all, any, optional);
  module.def("pin_in_all", pin_in_all, any, any, optional);
  module.def("is_run",
             [](const std::string& path) { return interruptibly([&] { return is_run(locate(path)); }); });
  module.def("step_folders", [](const std::string& path) {
    return interruptibly([&] { return step_folders(locate(path)); });
  });
  module.def("wait_for", wait_for);
  module.def("parse_memory", parse_memory);
  module.def("fail_at_exit", fail_at_exit);
}

}  // namespace tensorferry::python
