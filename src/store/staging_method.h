// The two ways in which a Staging makes its files the destination.
#pragma once
#include <mutex>
#include <set>

#include "store/staging.h"

namespace tensorferry {

inline constexpr const char* kJournalFolder = ".orbax-checkpoint-tmp-journal";

class Staging::Method {
 public:
  Method(Location destination, Location root, Kind kind, Role role)
      : destination(std::move(destination)), root(std::move(root)), kind(kind), role(role) {}
  virtual ~Method() = default;

  // Whether the file is one that commit() is to write.
  virtual bool holds_back(const std::string& /*name*/) { return false; }
  virtual void adopt(const std::string& name);
  virtual void sync() {}
  virtual void commit() = 0;
  // Removes what was not committed.
  virtual void clean_up() = 0;

  const Location destination;
  const Location root;
  const Kind kind;
  const Role role;
  bool needs_cleaning = role != Role::kGuest;

 protected:
  std::mutex mutex_;                  // guards the lists of names while files are being written
  std::vector<std::string> entries_;  // of the root, in the order in which they were made

 private:
  std::set<std::string> known_entries_;
};

// Under a temporary name beside the destination, or inside it if it cannot itself be replaced.
[[nodiscard]] std::unique_ptr<Staging::Method> stage_by_renaming(const Location& destination,
                                                                 Staging::Kind kind, Staging::Role role);
[[nodiscard]] Location temporary_root(const Location& destination);
// The names that an attempt was moving into `folder` when it was cut. None if it had moved them all.
[[nodiscard]] std::set<std::string> half_moved(const Location& folder);

// Where they are to stay, between a flag and the commit markers.
[[nodiscard]] std::unique_ptr<Staging::Method> stage_in_place(const Location& destination, Staging::Kind kind,
                                                              Staging::Role role);

}  // namespace tensorferry
