#include "store/staging.h"

#include "core/error.h"
#include "kernel/checksum.h"
#include "store/flag.h"
#include "store/staging_method.h"

namespace tensorferry {
namespace {

bool can_be_renamed(const Destination& destination) {
  const Location& place = destination.place;
  if (!place.store->traits().renames || place.store->is_mounted_bucket(place.nearest_existing().path))
    return false;
  return !has_flag_or_records(destination) && (!place.is_folder() || place.store->replaceable(place.path));
}

std::unique_ptr<Staging::Method> choose_method(const Destination& destination, Staging::Role role,
                                               const std::string& attempt_name) {
  if (destination.is_lent) return stage_in_lent_folder(destination, role, attempt_name);
  const Location& place = destination.place;
  if (destination.kind == Destination::Kind::kFolder && place.store->traits().renames && place.is_file())
    throw invalid("{} is a file, and the output is a folder", place.shown());
  const bool renames = role == Staging::Role::kFresh ? can_be_renamed(destination)
                                                     : by_renaming::is_attempt_name(attempt_name);
  std::unique_ptr<Staging::Method> method =
      renames ? by_renaming::stage(destination, role, attempt_name) : nullptr;
  return method ? std::move(method) : in_place::stage(destination, role, attempt_name);
}

}  // namespace

void write_file(const Location& file, Bytes content) {
  const std::unique_ptr<OutputFile> output = file.store->create(file.path, std::ssize(content));
  output->write(0, content);
  output->finish();
}

void settle(const Destination& destination) {
  if (destination.place.store->traits().renames) by_renaming::settle(destination);
  settled_flag(destination);
}

std::vector<Entry> occupants(const Destination& destination) { return take_stock(destination).occupants; }

bool withdraw(const Destination& destination, const std::string& aside) try {
  if (!can_be_renamed(destination) || !by_renaming::withdraw(destination, aside))
    in_place::withdraw(destination, aside);
  return true;
} catch (const Contended&) {
  return false;
}

void clear_attempts(const Destination& destination) try {
  if (destination.place.store->traits().renames) by_renaming::clear_attempts(destination);
  in_place::clear_attempts(destination);
} catch (const Contended&) {
  // The process that took over clears them.
}

std::optional<Staging::Earlier> Staging::find_earlier(const Destination& destination) {
  std::optional<Earlier> earlier = in_place::find_earlier(destination);
  return earlier || !destination.place.store->traits().renames ? earlier
                                                               : by_renaming::find_earlier(destination);
}

Staging::Staging(const Destination& destination, Role role, const std::string& attempt_name)
    : method_(choose_method(destination, role, attempt_name)) {}

Staging::~Staging() { method_->give_up(); }

const std::string& Staging::id() const { return method_->id; }

std::string Staging::unique_name(std::string_view ending) const { return fmt::format("{}-{}", id(), ending); }

std::string Staging::attempt_name() const { return method_->attempt_name(); }

Location Staging::journal() const { return method_->folder() / kJournalFolder; }

Location Staging::root() const { return method_->root(); }

Location Staging::place_of(const std::string& name) const { return method_->place_of(name); }

bool Staging::flushes_parts() const { return method_->flushes_parts(); }

bool Staging::keep() {
  method_->is_kept = true;
  return method_->can_resume && !method_->is_over;
}

Error Staging::cause_of(const Error& error) const {
  try {
    if (error.kind() == Error::Kind::kIo && !method_->is_over && method_->can_resume)
      method_->require_owner();
  } catch (const Contended& lost) {
    return lost;
  } catch (const Error&) {
    // The store is failing, as `error` says.
  }
  return error;
}

void Staging::announce(const std::vector<Entry>& files) { method_->announce(files); }

void Staging::adopt(const std::string& name) { method_->adopt(name); }

void Staging::sync() { method_->sync(); }

void Staging::commit() { method_->commit(); }

void Staging::remove_unadopted() try { method_->remove_unadopted(); } catch (const Error&) {
  // They are removed with the checkpoint.
}

// A name is adopted once it exists, or a sync() on another thread might mark its folder as synced too early.
std::unique_ptr<OutputFile> Staging::create(const std::string& name, std::int64_t size) {
  std::unique_ptr<OutputFile> file = method_->open(name, size, false);
  adopt(name);
  return file;
}

std::unique_ptr<OutputFile> Staging::join(const std::string& name, std::int64_t size) {
  std::unique_ptr<OutputFile> file = method_->open(name, size, true);
  adopt(name);
  return file;
}

void Staging::put(const std::string& name, Bytes content) {
  // Orbax looks only at a marker's name. With the token in it, an attempt can tell its own from another's.
  if (is_marker(name)) content = bytes_of(method_->token);
  method_->note_put(name, content);
  if (method_->holds_back(name, content)) return adopt(name);
  const std::unique_ptr<OutputFile> file = create(name, std::ssize(content));
  file->write(0, content);
  file->finish();
}

}  // namespace tensorferry
