#include "store/staging_method.h"

#include <algorithm>
#include <charconv>
#include <random>

#include "core/error.h"
#include "core/text.h"
#include "kernel/checksum.h"

namespace tensorferry {
namespace {

constexpr std::size_t kTokenDigits = 16;
constexpr std::size_t kFieldsOfAFile = 6;
constexpr int kReadTries = 3;

// Adds the folders above `name`, and the top one as an empty name.
void add_folders_of(const std::string& name, std::set<std::string>& folders) {
  folders.insert("");
  for (std::size_t end = name.find('/'); end != std::string::npos; end = name.find('/', end + 1))
    folders.insert(name.substr(0, end));
}

bool is_sealed(std::string_view text) {
  const std::size_t seal = text.rfind('\0') + 1;
  return text.substr(seal) == std::to_string(crc32c(bytes_of(text.substr(0, seal))));
}

Location below(const Location& base, const std::string& name) { return name.empty() ? base : base / name; }

}  // namespace

Contended taken_over(const Destination& destination) {
  const Error error =
      advise(invalid("another process is writing {}, has written it, or has removed the unfinished output",
                     destination.place.shown()),
             {}, "make sure that only one job has this destination");
  return Contended(error);
}

Contended appeared(const Destination& destination, const std::string& name) {
  const Error error =
      advise(io_error("{} exists, or has changed, since the destination was checked, "
                      "and is left as it is",
                      below(destination.base(), name).shown()),
             "another job or a user is writing there too.", "move it away, or give another destination");
  return Contended(error);
}

std::string new_token() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

bool is_token(std::string_view text) {
  return text.size() == kTokenDigits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool is_named_by_id(std::string_view name) {
  name.remove_prefix(name.rfind('/') + 1);
  return name.find('-') == kTokenDigits && is_token(name.substr(0, kTokenDigits));
}

std::string id_in(const std::string& name) { return name.substr(name.rfind('/') + 1, kTokenDigits); }

std::string displaced_name(const std::string& name, const std::string& id) {
  return fmt::format("{}.displaced-{}", name, id);
}

// A name may hold any byte but NUL, so NUL ends each field. The last field is the checksum of the others.
void write_lists(const Location& file, const FileLists& lists) {
  std::string text;
  for (const auto& [word, files] : lists) {
    for (const Entry& entry : files) {
      text += fmt::format("{1}{0}{2}{0}{3}{0}{4}{0}{5}{0}{6}{0}", '\0', word, entry.name, entry.size,
                          entry.version, entry.is_link ? "link" : "", entry.tag);
    }
  }
  text += std::to_string(crc32c(bytes_of(text)));
  write_file(file, bytes_of(text));
}

std::optional<FileLists> read_lists(const Location& file) {
  std::optional<std::string> text = read_if_present(file, kGiB);
  if (!text || !is_sealed(*text)) text = read_if_present(file, kGiB);
  if (!text || !is_sealed(*text)) return std::nullopt;
  const std::vector<std::string> fields = split(*text, '\0');
  FileLists lists;
  for (std::size_t at = 0; at + kFieldsOfAFile < fields.size(); at += kFieldsOfAFile) {
    const std::string& name = fields[at + 1];
    if (!stays_inside(name.ends_with('/') ? name.substr(0, name.size() - 1) : name))
      throw damaged("{} names '{}', which is outside its folder", file.shown(), printable(name));
    Entry& entry = lists[fields[at]].emplace_back(Entry{.name = name,
                                                        .size = parse_index(fields[at + 2]).value_or(0),
                                                        .is_link = !fields[at + 4].empty(),
                                                        .tag = fields[at + 5]});
    const std::string& version = fields[at + 3];
    std::from_chars(version.data(), version.data() + version.size(), entry.version);
  }
  return lists;
}

const Entry* find_file(const std::vector<Entry>& files, const std::string& name) {
  const auto found = std::ranges::lower_bound(files, name, {}, &Entry::name);
  return found != files.end() && found->name == name ? &*found : nullptr;
}

const Entry* first_not_in(const std::vector<Entry>& files, const std::vector<Entry>& known) {
  const auto found = std::ranges::find_if(files, [&](const Entry& file) {
    const Entry* same_name = find_file(known, file.name);
    return same_name == nullptr || !is_same_file(file, *same_name);
  });
  return found == files.end() ? nullptr : &*found;
}

bool is_marker(std::string_view name) { return name.substr(name.rfind('/') + 1) == kCommitMarker; }

std::optional<std::string> read_if_present(const Location& file, std::int64_t limit) {
  // A read fails if the file is replaced or removed under it, or has been since a snapshot listed it.
  Location now = file;
  for (int tries = 1;; ++tries) {
    try {
      return now.is_file() ? std::optional(now.read(limit)) : std::nullopt;
    } catch (const Error& error) {
      if (tries == kReadTries || error.kind() == Error::Kind::kCancelled) throw;
      if (std::shared_ptr<Store> live = now.store->live()) now.store = std::move(live);
    }
  }
}

void sync_if_present(const Location& folder) try { folder.store->sync(folder.path); } catch (const Error&) {
  if (folder.is_folder()) throw;
}

void prune(const Location& base, const std::vector<Entry>& files) {
  std::set<std::string> folders;
  for (const Entry& file : files) {
    if (const std::size_t slash = file.name.find('/'); slash != std::string::npos)
      folders.insert(file.name.substr(0, slash));
  }
  for (const std::string& folder : folders) base.store->remove_empty((base / folder).path);
}

void sync_folders_of(const Location& base, const std::vector<Entry>& files) {
  if (!base.store->traits().renames) return;
  std::set<std::string> folders;
  for (const Entry& file : files) add_folders_of(file.name, folders);
  for (auto folder = folders.rbegin(); folder != folders.rend(); ++folder)
    sync_if_present(below(base, *folder));
}

// An attempt that was interrupted may have made any of them, and left it unsynced.
void sync_above(const Location& folder) {
  if (!folder.store->traits().renames) return;
  for (Location above = folder.parent();; above = above.parent()) {
    above.store->sync(above.path);
    if (above.path == above.store->root() || !above.store->replaceable(above.path)) break;
  }
}

std::unique_ptr<OutputFile> Staging::Method::open(const std::string& name, std::int64_t size, bool joins) {
  const std::string path = place_of(name).path;
  return joins ? store_.join(path, size) : store_.create(path, size);
}

void Staging::Method::adopt(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  if (store_.traits().renames) {
    add_folders_of(name, unsynced_);
  } else if (is_named_by_id(name)) {
    adopted_.insert(name);
  }
}

void Staging::Method::remove_unadopted() {
  if (adopted_.empty() || destination.kind != Destination::Kind::kFolder) return;
  const Location& place = destination.place;
  const auto has_own_id = [&](const std::string& name) { return is_named_by_id(name) && id_in(name) == id; };
  std::vector<Entry> files = place.list_files();
  std::erase_if(files,
                [&](const Entry& file) { return !has_own_id(file.name) || adopted_.contains(file.name); });
  store_.remove_files(place.path, files);
  store_.drop_uploads_if(place.path, has_own_id);
}

void Staging::Method::note_put(const std::string& name, Bytes content) {
  if (is_marker(name)) return;
  const std::uint32_t crc = crc32c(content);
  const std::scoped_lock lock(mutex_);
  last_put = {name, crc};
}

void Staging::Method::give_up() noexcept try {
  if (is_over) return;
  try {
    if (is_kept && can_resume) return require_owner();
  } catch (const Contended&) {
    // What it wrote after it had lost the place is of no use to anybody.
  }
  clean_up();
} catch (const std::exception&) {
  // What is left does not look finished, and the error that brought us here matters more.
}

void Staging::Method::sync_names() {
  std::set<std::string> folders;
  {
    const std::scoped_lock lock(mutex_);
    folders.swap(unsynced_);
  }
  for (auto inner = folders.rbegin(); inner != folders.rend(); ++inner)
    store_.sync(below(folder() / kStagedFolder, *inner).path);
}

void Staging::Method::sync() {
  if (role != Role::kGuest) require_owner();
  const std::scoped_lock lock(syncing_);
  sync_names();
  if (is_folder_durable_ || !store_.traits().renames) return;
  sync_above(folder() / kStagedFolder);
  is_folder_durable_ = (folder() / kStagedFolder).is_folder();
}

// The journal must not outlive a file that it describes.
void Staging::Method::remove_journal() {
  can_resume = false;
  const Location journal = folder() / kJournalFolder;
  if (!journal.stat()) return;
  store_.remove(journal.path);
  sync_if_present(folder());
}

}  // namespace tensorferry
