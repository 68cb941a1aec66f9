#include <unordered_set>

#include "core/error.h"
#include "core/text.h"
#include "engine/run.h"

namespace tensorferry {

std::vector<std::string> survey(const std::vector<Tensor>& tensors) {
  std::unordered_set<const Source*> seen;

  std::vector<std::string> broken;
  std::vector<std::string> sparse;
  std::optional<Error> first;
  std::int64_t filled = 0;
  for (const Tensor& tensor : tensors) {
    for (const Source* source : sources_of(tensor)) {
      if (!seen.insert(source).second) continue;
      try {
        const std::int64_t absent = source->survey();
        if (absent > 0) sparse.push_back(source->name());
        filled += absent;
      } catch (const Error& error) {
        if (!first) first = error;
        broken.push_back(source->name());
      }
    }
  }
  if (first) throw about("cannot read " + listed(broken, 4), *first);
  if (filled == 0) return {};
  return {
      fmt::format("{} of {} not stored, and read as the fill value: the program that wrote it leaves out "
                  "chunks of zeros, "
                  "so a lost one looks the same",
                  counted(filled, "chunk"), listed(sparse, 4))};
}

}  // namespace tensorferry
