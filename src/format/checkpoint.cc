#include "format/checkpoint.h"

#include <set>

#include "core/parallel.h"
#include "store/staging.h"
#include "tensorferry/error.h"

namespace tensorferry {

Checkpoint open_confirmed(const Location& where, const std::function<Checkpoint()>& open) {
  constexpr std::size_t kMostAttempts = 5;
  for (std::set<std::string> problems; problems.size() < kMostAttempts;) {
    try {
      Checkpoint checkpoint = open();
      require_unchanged(where, checkpoint.witnesses);
      return checkpoint;
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::kDamaged) throw;
      where.store->drop_cache();
      if (problems.insert(error.what()).second) continue;
      if (!where.stat() || (where.is_folder() && is_flagged(where))) throw removed_while_read(where.path);
      throw;
    }
  }
  throw changed_while_read(where.path);
}

void require_unchanged(const Location& where, const std::vector<Witness>& witnesses) {
  parallel_for(witnesses.size(), requests_in_flight(where), [&](std::size_t i) {
    const std::optional<Entry> now = where.store->stat(witnesses[i].path);
    if (!now) throw removed_while_read(witnesses[i].path);
    if (now->version != witnesses[i].version) throw changed_while_read(witnesses[i].path);
  });
}

}  // namespace tensorferry
