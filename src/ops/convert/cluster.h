// Runs one conversion on many machines. The driver partitions the units into tasks, workers write them into
// the driver's uncommitted output and send back results, and the driver commits.
#pragma once
#include "engine/plan.h"
#include "ops/convert/conversion.h"
#include "ops/convert/unit_result.h"

namespace tensorferry {

using Task = std::vector<std::int64_t>;  // the numbers of its units

// Runs Workers on other machines. It may run a task more than once.
class Cluster {
 public:
  virtual ~Cluster() = default;
  // Returns how many tasks it can run at once.
  virtual int connect() = 0;
  virtual void start(const std::string& job_spec, const std::vector<Task>& tasks) = 0;
  // Returns the result of Worker::write() for a finished task, once for each task. Returns an empty string if
  // none finishes within a short wait.
  virtual std::string collect() = 0;
  // No task is running when this returns. It is always called after connect(), even after a failure.
  virtual void stop() noexcept = 0;
};

// Has the cluster write `units`, for which `plan` was made, and passes each task's results to `on_written`.
// While it waits it passes empty results, so that the journal can be flushed before the next task ends.
void dispatch(const Conversion& conversion, const Fingerprint& fingerprint, const std::string& attempt_name,
              const Task& units, const Plan& plan, Cluster& cluster,
              const std::function<void(std::vector<UnitResult>)>& on_written);

class Worker {
 public:
  // Takes the driver's arguments. Throws Error unless they give the same conversion on this machine.
  Worker(const Location& source, const Location& destination, ConvertOptions options,
         const std::string& job_spec);

  // Writes the task's units, and returns their encoded results once the data is durable.
  [[nodiscard]] std::string write(const Task& task);

 private:
  std::optional<Conversion> conversion_;
  std::optional<Staging> staging_;
};

}  // namespace tensorferry
