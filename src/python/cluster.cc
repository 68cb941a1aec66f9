// Lets a Python object be a Cluster, and a Python process a Worker.
#include "ops/convert/cluster.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <csignal>

#include "cli/perform.h"
#include "core/error.h"
#include "python/bindings.h"
#include "store/any/locate.h"

namespace tensorferry::python {
namespace {

class PythonCluster final : public Cluster {
 public:
  explicit PythonCluster(nb::object cluster) : cluster_(keep(std::move(cluster))) {}

  // Ray installs its own SIGTERM handler. This restores the process's, which stops the conversion cleanly.
  int connect() override {
    struct sigaction before {};
    ::sigaction(SIGTERM, nullptr, &before);
    const int workers = call<int>("connect");
    ::sigaction(SIGTERM, &before, nullptr);
    return workers;
  }

  void start(const std::string& job_spec, const std::vector<Task>& tasks) override {
    call<void>("start", job_spec, tasks);
  }
  std::string collect() override { return call<std::string>("collect"); }

  void stop() noexcept override try { call<void>("stop"); } catch (const std::exception&) {
    // A cluster that does not answer is not running tasks either.
  }

 private:
  template <class Result, class... Args>
  Result call(const char* method, const Args&... args) {
    const nb::gil_scoped_acquire gil;
    try {
      const nb::object result = cluster_->attr(method)(args...);
      if constexpr (!std::is_void_v<Result>) return nb::cast<Result>(result);
    } catch (const nb::python_error& error) {
      // Any failure of a worker or the cluster counts as transient, unless it is damage.
      const Error failure = error_from(error).value_or(invalid("{}", nb::str(error.value()).c_str()));
      throw failure.kind() == Error::Kind::kDamaged ? failure : with_kind(Error::Kind::kIo, failure);
    }
  }

  std::shared_ptr<nb::object> cluster_;
};

void make_worker(Worker* self, const std::vector<std::string>& words, const std::string& job_spec,
                 int threads) {
  const cli::Arguments arguments = cli::parse_arguments(words).value();
  ConvertOptions options = cli::completed(arguments.convert, arguments);
  options.resources.threads = threads;
  new (self) Worker(locate(arguments.first), locate(arguments.second), options, job_spec);
}

}  // namespace

std::shared_ptr<Cluster> cluster_for(const cli::Arguments& arguments, const std::vector<std::string>& words) {
  const nb::gil_scoped_acquire gil;
  const nb::object cluster = nb::module_::import_("tensorferry._ray").attr("Cluster");
  return std::make_shared<PythonCluster>(cluster(arguments.ray, words, arguments.resources.threads));
}

void bind_cluster(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> released;
  nb::class_<Worker>(module, "Worker")
      .def("__init__", make_worker, released)
      .def("write", &Worker::write, released);
}

}  // namespace tensorferry::python
