// How the processes of one job agree. All of them make the same calls in the same order.
#pragma once
#include <functional>
#include <string>
#include <vector>

#include "tensorferry/error.h"

namespace tensorferry {

// As it stands, a process on its own. One thread uses it at a time.
class ProcessGroup {
 public:
  virtual ~ProcessGroup() = default;
  [[nodiscard]] virtual int rank() const { return 0; }
  [[nodiscard]] virtual int size() const { return 1; }

  // Does `work` and returns every process's result, by rank. If it threw anywhere, this throws everywhere
  // with one kind of Error, which is damage only if nothing worse happened.
  std::vector<std::string> all_gather(const std::function<std::string()>& work);
  void run_on_all(const std::function<void()>& work);

 protected:
  // Every process's message, by rank.
  virtual std::vector<std::string> exchange_messages(const std::string& message) { return {message}; }
};

}  // namespace tensorferry
