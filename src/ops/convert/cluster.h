// One conversion on many machines. The driver deals its units out in tasks, workers write them into the
// driver's unfinished output and send back results, and the driver commits.
#pragma once
#include "engine/plan.h"
#include "ops/convert/conversion.h"
#include "ops/convert/unit_result.h"

namespace tensorferry {

using Task = std::vector<std::int64_t>;  // of units

// What runs Workers somewhere. It may run a task more than once.
class Cluster {
 public:
  virtual ~Cluster() = default;
  // Returns how many tasks it can run at once.
  virtual int connect() = 0;
  virtual void start(const std::string& job_spec, const std::vector<Task>& tasks) = 0;
  // What Worker::write() returned for some task, once for each. Empty after a short wait.
  virtual std::string collect() = 0;
  // When this returns no task is running. It is called after connect(), whatever has failed.
  virtual void stop() noexcept = 0;
};

// Has the cluster write `units`, for which `plan` was made, and passes each task's results to `on_written`.
// While it waits it passes none, so that the journal need not wait for the next task.
void dispatch(const Conversion& conversion, const Fingerprint& fingerprint, const std::string& attempt_name,
              const Task& units, const Plan& plan, Cluster& cluster,
              const std::function<void(std::vector<UnitResult>)>& on_written);

class Worker {
 public:
  // The arguments are the driver's. Throws Error unless they give the driver's conversion here too.
  Worker(const Location& source, const Location& destination, const ConvertOptions& options,
         const std::string& job_spec);

  // Returns the results, once the data is durable.
  [[nodiscard]] std::string write(const Task& task);

 private:
  std::optional<Conversion> conversion_;
  std::optional<Staging> staging_;
};

}  // namespace tensorferry
