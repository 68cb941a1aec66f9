// Collective operations between the processes of one job. All of them make the same calls in the same order.
//
// Each operation is one round: every process sends a message to a leader, which answers with a verdict. So
// only the leader's work and traffic grow with the job.
#pragma once
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "tensorferry/error.h"

namespace tensorferry {

// The base class is a group of one process. Only one thread may use a group at a time.
class ProcessGroup {
 public:
  struct Verdict {
    std::string common;              // goes to all processes
    std::map<int, std::string> own;  // goes to single ranks, at the cost of one more request each
  };

  // What one process gets of a Verdict.
  struct Reply {
    std::string common;
    std::string own;
  };

  using Work = std::function<std::string()>;
  // Is given the result of every process's work, by rank, and may move from them.
  using Judge = std::function<Verdict(std::vector<std::string>& results)>;

  virtual ~ProcessGroup() = default;
  [[nodiscard]] virtual int rank() const { return 0; }
  [[nodiscard]] virtual int size() const { return 1; }

  // Runs `work` in every process, and then `judge` in the process `leader`. If either threw anywhere, this
  // throws the same kind of Error in all processes. That kind is kDamaged only if nothing worse happened.
  Reply decide(const Work& work, const Judge& judge, int leader = 0);

  // These are rounds of decide() too.
  void run_on_all(const std::function<void()>& work);
  // Runs `work` in the first process only, and returns its result in all.
  std::string broadcast(const Work& work);
  // Returns in how many processes `holds` gives true.
  int count(const std::function<bool()>& holds);

 protected:
  // Sends `message` to `leader`. There it returns every process's message, by rank, and elsewhere none.
  virtual std::vector<std::string> gather(std::string message, int leader);
  // Follows each gather(). Only the leader has a verdict.
  virtual Reply scatter(const Verdict* verdict);
};

}  // namespace tensorferry
