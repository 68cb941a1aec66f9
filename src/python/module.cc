#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "cli/perform.h"
#include "cli/program.h"
#include "core/error.h"
#include "core/names.h"
#include "core/stop.h"
#include "engine/budget.h"
#include "python/bindings.h"
#include "python/interruptible.h"
#include "weights/export.h"

namespace tensorferry::python {
namespace {

nb::module_ errors() { return nb::module_::import_("tensorferry._errors"); }

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object raised =
        errors().attr("error_of")(name_of(error.kind()), error.problem(), error.cause(), error.fix());
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  }
}

// Supplies what the native program cannot: one line for each flag that needs Python.
void extend(cli::Arguments& arguments, const std::vector<std::string>& words) {
  if (!arguments.ray.empty()) arguments.cluster = cluster_for(arguments, words);
  if (arguments.prompt) arguments.tokenizer = package_tokenizer(arguments.chat);
}

int run_program(const std::vector<std::string>& words) {
  return cli::run_program(words, [&](cli::Arguments& arguments) { extend(arguments, words); });
}

std::string run_command(const std::vector<std::string>& words) {
  std::optional<cli::Arguments> arguments = cli::parse_arguments(words);
  if (!arguments) throw invalid("that is no command");
  std::string json;
  interruptibly(arguments->resources, [&] {
    extend(*arguments, words);
    json = cli::json_of(cli::perform(*arguments));
  });
  return json;
}

// Returns what is wrong with the command line itself, or nullopt.
std::optional<std::string> usage_problem(const std::vector<std::string>& words) {
  const std::optional<Error> refusal =
      refusal_of([&] { std::ignore = requested_dtype(cli::parse_arguments(words).value().convert.dtype); });
  return refusal ? std::optional(first_line(*refusal)) : std::nullopt;
}

void bind_options(nb::module_& module) {
  nb::class_<Resources>(module, "Resources")
      .def("__init__",
           [](Resources* self, const std::string& memory, int threads) {
             new (self) Resources{memory.empty() ? 0 : parse_memory(memory), threads};
           })
      .def_prop_ro("budget", [](const Resources& self) { return budget_of(self).memory_bytes; });
  nb::class_<ModelOptions>(module, "ModelOptions").def(nb::init<std::string, std::string, std::string>());
}

}  // namespace

std::optional<Error> error_from(const nb::python_error& raised) {
  if (!raised.matches(errors().attr("Error"))) return std::nullopt;
  const auto field = [&](const char* name) { return nb::cast<std::string>(raised.value().attr(name)); };
  const auto kind = std::ranges::find(kErrorKindNames, field("kind")) - kErrorKindNames.begin();
  return Error(static_cast<Error::Kind>(kind), field("problem"), field("cause"), field("fix"));
}

std::shared_ptr<nb::object> keep(nb::object object) {
  return {new nb::object(std::move(object)), [](nb::object* kept) {
            const nb::gil_scoped_acquire gil;
            delete kept;
          }};
}

}  // namespace tensorferry::python

NB_MODULE(_core, module) {
  using namespace tensorferry::python;
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_error);
  module.attr("version") = TENSORFERRY_VERSION;
  module.def("run_command", run_command);
  module.def("usage_problem", usage_problem);
  module.def("run_program", run_program, nb::call_guard<nb::gil_scoped_release>());

  bind_options(module);
  bind_cluster(module);
  bind_trees(module);
  bind_checkpoints(module);
  bind_live(module);
  bind_models(module);
  bind_runs(module);
  bind_items(module);
  bind_rotary(module);
}
