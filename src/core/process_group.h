// Collective operations between the processes of one job. All of them make the same calls in the same order.
#pragma once
#include <functional>
#include <string>
#include <vector>

#include "tensorferry/error.h"

namespace tensorferry {

// The base class is a group of one process. Only one thread may use a group at a time.
class ProcessGroup {
 public:
  virtual ~ProcessGroup() = default;
  [[nodiscard]] virtual int rank() const { return 0; }
  [[nodiscard]] virtual int size() const { return 1; }

  // Runs `work` and returns every process's result, by rank. If it threw in any process, this throws the same
  // kind of Error in all of them. That kind is kDamaged only if nothing worse happened.
  std::vector<std::string> all_gather(const std::function<std::string()>& work);
  void run_on_all(const std::function<void()>& work);

 protected:
  // Sends `message` to all processes, and returns every process's message, by rank.
  virtual std::vector<std::string> exchange_messages(const std::string& message) { return {message}; }
};

}  // namespace tensorferry
