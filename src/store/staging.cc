#include "store/staging.h"

#include <algorithm>

#include "store/staging_method.h"

namespace tensorferry {

void write_file(const Location& file, Bytes content) {
  const std::unique_ptr<OutputFile> output = file.store->create(file.path, std::ssize(content));
  output->write(0, content);
  output->finish();
}

bool is_vacant(const Location& folder) {
  if (!folder.store->traits().renames && is_flagged(folder)) return true;
  const std::set<std::string> leftovers = half_moved(folder);
  return std::ranges::all_of(folder.list(), [&](const Entry& entry) {
    return entry.name == kUnfinishedSuffix || entry.name == "lost+found" || leftovers.contains(entry.name);
  });
}

void Staging::Method::adopt(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  const std::string entry = name.substr(0, name.find('/'));
  if (known_entries_.insert(entry).second) entries_.push_back(entry);
}

Location Staging::journal_folder(const Location& destination, Kind kind) {
  const Location place = destination.resolved();
  if (place.store->traits().renames) return temporary_root(place) / kJournalFolder;
  return kind == Kind::kFolder ? place / kJournalFolder : Location{place.store, place.path + kJournalFolder};
}

Staging::Staging(const Location& destination, Kind kind, Role role)
    : method_((destination.store->traits().renames ? stage_by_renaming : stage_in_place)(destination, kind,
                                                                                         role)) {}

Staging::~Staging() {
  try {
    if (method_->needs_cleaning) method_->clean_up();
  } catch (const std::exception&) {
    // What is left does not look finished, and the error that brought us here matters more.
  }
}

const Location& Staging::root() const { return method_->root; }
void Staging::keep() { method_->needs_cleaning = false; }
void Staging::adopt(const std::string& name) { method_->adopt(name); }
void Staging::sync() { method_->sync(); }
void Staging::commit() { method_->commit(); }

// A name is adopted once it exists, or a sync() on another thread might tick its folder off too early.
std::unique_ptr<OutputFile> Staging::create(const std::string& name, std::int64_t size) {
  std::unique_ptr<OutputFile> file = root().store->create((root() / name).path, size);
  adopt(name);
  return file;
}

std::unique_ptr<OutputFile> Staging::join(const std::string& name, std::int64_t size) {
  std::unique_ptr<OutputFile> file = root().store->join((root() / name).path, size);
  adopt(name);
  return file;
}

void Staging::put(const std::string& name, Bytes content) {
  if (method_->holds_back(name)) return;
  write_file(root() / name, content);
  adopt(name);
}

}  // namespace tensorferry
